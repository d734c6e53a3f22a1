// A workgroup multiplies `ENTRIES` entries of one expert by `OUTPUTS` of its rows. In each round it decodes `DEPTH`
// groups of every row into workgroup memory, beside the inputs for them. `vector_tiles.wgsl` or `matrix_tiles.wgsl`
// keeps and multiplies those.

var<workgroup> entries: array<u32, ENTRIES>;
var<workgroup> sources: array<u32, ENTRIES>;
var<private> entry_count: u32;
var<private> balance: u32;

// Returns whether the workgroup has any entries. The last stands in for those that it lacks.
fn begin() -> bool {
    let expert = a.first_expert + block.z;
    let all = words[select(a.counts + expert, ROW_COUNT, a.routes == 0)];
    if all <= block.x * ENTRIES {
        return false;
    }
    entry_count = min(all - block.x * ENTRIES, ENTRIES);
    if thread < ENTRIES {
        var entry = block.x * ENTRIES + min(thread, entry_count - 1);
        if a.routes != 0 {
            entry = words[a.lists + expert * a.list_pitch + entry];
        }
        entries[thread] = entry;
        sources[thread] = a.input + first_input(entry);
    }
    workgroupBarrier();
    return true;
}

// Fills workgroup memory from `first_group` on.
fn stage(first_group: u32) {
    const FOURS = 8 * DEPTH;
    var inputs: array<vec4f, INPUT_TURNS>;
    for (var turn = 0u; turn < INPUT_TURNS; turn++) { // unrolled
        inputs[turn] = load4(sources[(turn * THREADS + thread) / FOURS] + 32 * first_group + thread % FOURS * 4);
    }
    let output = block.y * OUTPUTS + thread % OUTPUTS;
    let depth = thread / OUTPUTS;
    var all: array<vec4f, 8>;
    if depth < DEPTH && output < a.outputs {
        let row = row_start(block.z, output);
        let group = first_group + depth;
        choose_unit(row, group / GROUPS);
        all = values(group % GROUPS);
        balance += share_of_sum(group % GROUPS);
        if group == 0 {
            balance += row_checksum(row);
        }
    }
    workgroupBarrier();
    for (var turn = 0u; turn < INPUT_TURNS; turn++) { // unrolled
        keep_inputs((turn * THREADS + thread) / FOURS, thread % FOURS, inputs[turn]);
    }
    if depth < DEPTH {
        for (var four = 0u; four < 8u; four++) { // unrolled
            keep_weights(thread % OUTPUTS, 8 * depth + four, all[four]);
        }
    }
    workgroupBarrier();
}

// Both are counted within the workgroup.
fn finish(entry: u32, output: u32, product: f32) {
    if entry < entry_count && block.y * OUTPUTS + output < a.outputs {
        deliver(entries[entry], block.y * OUTPUTS + output, product);
    }
}
