// Prefill's tiles in f32, for any device. A thread has four entries, and eight outputs that lie 16 apart.

// One more than a row's fours, so that rows start in different banks.
const PITCH = 9u;

var<workgroup> kept_weights: array<vec4f, OUTPUTS * PITCH>;
var<workgroup> kept_inputs: array<vec4f, ENTRIES * PITCH>;

fn keep_weights(output: u32, four: u32, x: vec4f) {
    kept_weights[output * PITCH + four] = x;
}

fn keep_inputs(entry: u32, four: u32, x: vec4f) {
    kept_inputs[entry * PITCH + four] = x;
}

fn run() {
    if !begin() {
        return;
    }
    let entry = thread / 16 * 4;
    var sums: array<vec4f, 8>;
    for (var group = 0u; group < a.units * GROUPS; group++) {
        stage(group);
        for (var four = 0u; four < 8 && entry < entry_count; four++) {
            let at = entry * PITCH + four;
            let x = transpose(mat4x4f(
                kept_inputs[at], kept_inputs[at + PITCH], kept_inputs[at + 2 * PITCH], kept_inputs[at + 3 * PITCH]
            ));
            for (var own = 0u; own < 8u; own++) { // unrolled
                let w = kept_weights[(16 * own + thread % 16) * PITCH + four];
                sums[own] = fma(x[3], w.wwww, fma(x[2], w.zzzz, fma(x[1], w.yyyy, fma(x[0], w.xxxx, sums[own]))));
            }
        }
    }
    settle(balance, a.entry);
    for (var own = 0u; own < 8u; own++) { // unrolled
        for (var next = 0u; next < 4; next++) {
            finish(entry + next, 16 * own + thread % 16, sums[own][next]);
        }
    }
}
