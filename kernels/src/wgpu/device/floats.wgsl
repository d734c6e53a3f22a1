// The formats that store each value by itself. Each routine gives values `4 * index` and on of the unit.

fn decode_f32(index: u32) -> vec4f {
    return bitcast<vec4f>(vec4u(word(4 * index), word(4 * index + 1), word(4 * index + 2), word(4 * index + 3)));
}

fn decode_f16(index: u32) -> vec4f {
    return halves(vec2u(word(2 * index), word(2 * index + 1)));
}

fn decode_bf16(index: u32) -> vec4f {
    let pair = vec2u(word(2 * index), word(2 * index + 1));
    return bitcast<vec4f>((pair.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000));
}

fn decode_fp8(index: u32) -> vec4f {
    return e4m3(unpack4xU8(word(1 + index))) * bitcast<f32>(word(0));
}

// The 32 values of one of the unit's groups.
fn values(group: u32) -> array<vec4f, 8> {
    var all: array<vec4f, 8>;
    for (var index = 0u; index < 8u; index++) { // unrolled
        all[index] = DECODE(8 * group + index);
    }
    return all;
}
