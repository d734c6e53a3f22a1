// Prefill's tiles in f16, for a device with cooperative matrices of `SIDE` by `SIDE`. Each of eight subgroups has
// four matrices of entries and two of outputs, and sums in f32.

alias Inputs = MATRIX<f16, A>;
alias Weights = MATRIX<f16, B>;
alias Sums = MATRIX<f32, C>;

// In fours. Rows start at multiples of 16 bytes, and in different banks.
const PITCH = 8 * DEPTH + 2;
const AREA = SIDE * SIDE;

var<workgroup> kept_weights: array<vec4<f16>, OUTPUTS * PITCH>;
var<workgroup> kept_inputs: array<vec4<f16>, ENTRIES * PITCH>;
var<workgroup> results: array<f32, 8 * AREA>;

fn keep_weights(output: u32, four: u32, x: vec4f) {
    kept_weights[output * PITCH + four] = vec4<f16>(x);
}

fn keep_inputs(entry: u32, four: u32, x: vec4f) {
    kept_inputs[entry * PITCH + four] = vec4<f16>(x);
}

fn first_entry(owner: u32, matrix: u32) -> u32 {
    return (owner / 4 * 4 + matrix / 2) * SIDE;
}

fn first_output(owner: u32, matrix: u32) -> u32 {
    return (owner % 4 * 2 + matrix % 2) * SIDE;
}

fn run() {
    if !begin() {
        return;
    }
    var sums: array<Sums, 8>;
    for (var group = 0u; group < a.units * GROUPS; group += DEPTH) {
        stage(group);
        if subgroup < 8 && first_entry(subgroup, 0) < entry_count {
            for (var four = 0u; four < 8 * DEPTH; four += SIDE / 4) {
                let left = coopLoad<Weights>(&kept_weights[first_output(subgroup, 0) * PITCH + four], PITCH);
                let right = coopLoad<Weights>(&kept_weights[first_output(subgroup, 1) * PITCH + four], PITCH);
                for (var pair = 0u; pair < 4u; pair++) { // unrolled
                    let x = coopLoadT<Inputs>(&kept_inputs[first_entry(subgroup, 2 * pair) * PITCH + four], PITCH);
                    sums[2 * pair] = coopMultiplyAdd(x, left, sums[2 * pair]);
                    sums[2 * pair + 1] = coopMultiplyAdd(x, right, sums[2 * pair + 1]);
                }
            }
        }
    }
    settle(balance, a.entry);
    for (var matrix = 0u; matrix < 8u; matrix++) { // unrolled
        if subgroup < 8 {
            coopStoreT(sums[matrix], &results[subgroup * AREA], SIDE);
        }
        workgroupBarrier();
        for (var index = thread; index < 8 * AREA; index += THREADS) {
            let entry = first_entry(index / AREA, matrix) + index % AREA / SIDE;
            finish(entry, first_output(index / AREA, matrix) + index % SIDE, results[index]);
        }
        workgroupBarrier();
    }
}
