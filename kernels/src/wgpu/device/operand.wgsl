// Writes the rows that products read. They are floats, and for decode also 16-bit integers, which are about as
// exact as f16 and multiply by 8-bit codes in two packed dot products.
//
// A group of 32 integers takes five quads: the high and the low bytes of each half, and then both halves' scales
// and both halves' sums.

// `index` counts runs of 16 values.
fn emit(row: u32, index: u32, sixteen: mat4x4f) {
    let first = row * a.pitch + 16 * index;
    var peak = magnitude(1e-30);
    for (var four = 0u; four < 4u; four++) { // unrolled
        store4(a.output + first + 4 * four, sixteen[four]);
        peak = max(peak, peak_of(sixteen[four]));
    }
    if a.packed == 0 {
        return;
    }
    let scale = bitcast<f32>(peak) / (127.0 * 256.0);
    var high: vec4u;
    var low: vec4u;
    var sums: vec4i;
    for (var four = 0u; four < 4u; four++) { // unrolled
        let codes = vec4i(round(sixteen[four] / scale));
        high[four] = pack4xI8((codes + 128) >> vec4u(8));
        low[four] = pack4xI8(codes);
        sums += codes;
    }
    let group = a.packed + first / 32 * 20;
    quads[group / 4 + index % 2 * 2] = high;
    quads[group / 4 + index % 2 * 2 + 1] = low;
    store(group + 16 + index % 2, scale);
    store(group + 18 + index % 2, scale * f32(sums.x + sums.y + sums.z + sums.w));
}

// Zeros take the place of columns past the row's end.
fn within(four: vec4f, column: u32) -> vec4f {
    return select(vec4f(), four, column + vec4u(0, 1, 2, 3) < vec4u(a.width));
}
