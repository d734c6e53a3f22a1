// The formats whose codes are numbers. `model/src/format/blocks.rs` has their plain decoders.

fn decode_q4_0(g: u32) -> Group {
    let scale = half_at(18 * g);
    return nibbles(18 * g + 2, scale, -8.0 * scale);
}

fn decode_q4_1(g: u32) -> Group {
    return nibbles(20 * g + 4, half_at(20 * g), half_at(20 * g + 2));
}

// Four bytes of fifth bits, and then the nibbles.
fn five_bits(at: u32, scale: f32, offset: f32) -> Group {
    let fifths = vec4u(four_bytes(at)) >> vec4u(0, 4, 8, 12);
    return with_bits(nibbles(at + 4, scale, offset), spread(fifths), spread(fifths >> vec4u(16)), 4);
}

fn decode_q5_0(g: u32) -> Group {
    let scale = half_at(22 * g);
    return five_bits(22 * g + 2, scale, -16.0 * scale);
}

fn decode_q5_1(g: u32) -> Group {
    return five_bits(24 * g + 4, half_at(24 * g), half_at(24 * g + 2));
}

// The same bits of each of 32 bytes.
fn wide(at: u32, shift: u32, mask: u32, scales: vec2f, offsets: vec2f) -> Group {
    return Group(fields(at, shift, mask), fields(at + 16, shift, mask), scales, offsets);
}

// Adds the same bits of each of 32 more bytes, `up` places higher.
fn with_wide(group: Group, at: u32, shift: u32, mask: u32, up: u32) -> Group {
    return with_bits(group, fields(at, shift, mask), fields(at + 16, shift, mask), up);
}

fn decode_q8_0(g: u32) -> Group {
    return wide(34 * g + 2, 0, 255, vec2f(half_at(34 * g)), vec2f());
}

fn decode_q2_k(g: u32) -> Group {
    let both = vec2u(byte(2 * g), byte(2 * g + 1));
    let scales = half_at(80) * vec2f(both & vec2u(15));
    return wide(16 + g / 4 * 32, g % 4 * 2, 3, scales, -half_at(82) * vec2f(both >> vec2u(4)));
}

fn q3_k_scale(s: u32) -> f32 {
    let low = (byte(96 + s % 8) >> (s / 8 * 4)) & 15;
    return half_at(108) * (f32(low | (((byte(104 + s % 4) >> (s / 4 * 2)) & 3) << 4)) - 32.0);
}

fn decode_q3_k(g: u32) -> Group {
    let scales = vec2f(q3_k_scale(2 * g), q3_k_scale(2 * g + 1));
    return with_wide(wide(32 + g / 4 * 32, g % 4 * 2, 3, scales, -4.0 * scales), 0, g, 1, 2);
}

// Q4_K and Q5_K: two halves, then a 6-bit scale and a 6-bit minimum for each group.
fn with_minimums(g: u32, codes: u32) -> Group {
    let first = vec2u(byte(4 + g % 4), byte(8 + g % 4));
    let last = ((vec2u(byte(12 + g % 4)) >> vec2u(0, 4)) & vec2u(15)) | ((first >> vec2u(6)) << vec2u(4));
    let both = unpack2x16float(word(0)) * vec2f(select(last, first & vec2u(63), g < 4));
    return wide(codes + g / 2 * 32, g % 2 * 4, 15, both.xx, -both.yy);
}

fn decode_q4_k(g: u32) -> Group {
    return with_minimums(g, 16);
}

fn decode_q5_k(g: u32) -> Group {
    return with_wide(with_minimums(g, 48), 16, g, 1, 4);
}

fn decode_q6_k(g: u32) -> Group {
    let scales = half_at(208) * vec2f(unpack4xI8(two_bytes(192 + 2 * g)).xy);
    let low = wide(g / 4 * 64 + g % 2 * 32, g % 4 / 2 * 4, 15, scales, -32.0 * scales);
    return with_wide(low, 128 + g / 4 * 32, g % 4 * 2, 3, 4);
}

// A group of the block that starts `at`.
fn with_zero_point(at: u32, g: u32) -> Group {
    let scale = half_at(at);
    return nibbles(at + 3 + 16 * g, scale, -f32(byte(at + 2)) * scale);
}

fn decode_int4_g32(g: u32) -> Group {
    return with_zero_point(19 * g, 0);
}

fn decode_int4_g64(g: u32) -> Group {
    return with_zero_point(0, g);
}

fn decode_int4_g128(g: u32) -> Group {
    return with_zero_point(0, g);
}
