// The entry point and `fold`, for a device that has subgroups. A kernel's own file has `run`.

var<private> subgroup: u32;
var<private> subgroup_count: u32;
var<workgroup> folded: array<u32, THREADS>;

fn fold(value: u32, how: u32) -> u32 {
    var result: u32;
    if how == FLOAT_SUM {
        result = bitcast<u32>(subgroupAdd(bitcast<f32>(value)));
    } else if how == WORD_SUM {
        result = subgroupAdd(value);
    } else {
        result = subgroupMax(value);
    }
    folded[subgroup] = result;
    workgroupBarrier();
    result = folded[0];
    for (var other = 1u; other < subgroup_count; other++) {
        result = joined(result, folded[other], how);
    }
    workgroupBarrier();
    return result;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_id) own: u32,
    @builtin(num_subgroups) count: u32,
) {
    thread = index;
    block = id;
    subgroup = own;
    subgroup_count = count;
    run();
}
