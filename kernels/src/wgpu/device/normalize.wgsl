// RMS norm, with a workgroup for each row, or for each draw.

// A row need not start at a multiple of four.
fn inputs(start: u32, column: u32) -> vec4f {
    if a.width % 4 == 0 {
        return within(load4(start + min(column, a.width - 4)), column);
    }
    let at = start + min(column + vec4u(0, 1, 2, 3), vec4u(a.width - 1));
    return within(vec4f(load(at.x), load(at.y), load(at.z), load(at.w)), column);
}

fn run() {
    var row = block.x;
    if a.drawn != 0 {
        row = words[DRAWN_ROWS + block.x];
    }
    let start = a.input + row * a.width;
    var squares = 0.0;
    for (var index = thread; index < a.pitch / 16; index += THREADS) {
        for (var four = 0u; four < 4u; four++) { // unrolled
            let x = inputs(start, 16 * index + 4 * four);
            squares += dot(x, x);
        }
    }
    squares = workgroup_sum(squares);
    if thread == 0 && !is_finite(squares) {
        report(a.alarm);
    }
    let scale = inverseSqrt(squares / f32(a.width) + bitcast<f32>(a.epsilon));
    for (var index = thread; index < a.pitch / 16; index += THREADS) {
        var normed: mat4x4f;
        for (var four = 0u; four < 4u; four++) { // unrolled
            let column = 16 * index + 4 * four;
            normed[four] = inputs(start, column) * scale * inputs(a.weight, column);
        }
        emit(block.x, index, normed);
    }
}
