// The entry point and `fold`, for any device. A kernel's own file has `run`.

var<workgroup> folded: array<u32, THREADS>;

fn fold(value: u32, how: u32) -> u32 {
    const RUN = 16u;
    folded[thread] = value;
    workgroupBarrier();
    if thread % RUN == 0 {
        var part = value;
        for (var other = 1u; other < RUN; other++) {
            part = joined(part, folded[thread + other], how);
        }
        folded[thread] = part;
    }
    workgroupBarrier();
    var result = folded[0];
    for (var other = RUN; other < THREADS; other += RUN) {
        result = joined(result, folded[other], how);
    }
    workgroupBarrier();
    return result;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) id: vec3u) {
    thread = index;
    block = id;
    run();
}
