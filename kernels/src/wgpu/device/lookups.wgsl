// The formats whose codes index a table. `model/src/format/lookup.rs` has their plain decoders.

// `table` has 16 bytes, and each byte of `codes` picks one.
fn picked(table: vec4u, codes: u32) -> u32 {
    let each = unpack4xU8(codes);
    let odd = (each & vec4u(4)) != vec4u();
    let four = select(select(table.xxxx, table.yyyy, odd), select(table.zzzz, table.wwww, odd), each > vec4u(7));
    return pack4xU8(four >> ((each & vec4u(3)) * 8));
}

fn all_picked(table: vec4u, codes: vec4u) -> vec4u {
    return vec4u(picked(table, codes.x), picked(table, codes.y), picked(table, codes.z), picked(table, codes.w));
}

fn looked_up(table: vec4u, group: Group) -> Group {
    return Group(all_picked(table, group.low), all_picked(table, group.high), group.scales, vec2f());
}

// The tables are in the workspace, as the codebooks are.
fn decode_iq4_nl(g: u32) -> Group {
    return looked_up(quads[IQ4_VALUES / 4], nibbles(18 * g + 2, half_at(18 * g), 0.0));
}

fn decode_iq4_xs(g: u32) -> Group {
    let scale = ((word(1) >> (4 * g)) & 15) | (((word(0) >> (16 + 2 * g)) & 3) << 4);
    return looked_up(quads[IQ4_VALUES / 4], nibbles(8 + 16 * g, half_at(0) * (f32(scale) - 32.0), 0.0));
}

fn decode_mxfp4(g: u32) -> Group {
    let exponent = byte(17 * g);
    let scale = bitcast<f32>(select((exponent - 1) << 23, (exponent + 1) << 21, exponent < 2));
    return looked_up(quads[FP4_VALUES / 4], nibbles(17 * g + 1, scale, 0.0));
}

fn decode_nvfp4(g: u32) -> Group {
    let scales = e4m3(unpack4xU8(two_bytes(4 + 2 * g))).xy * 0.5 * bitcast<f32>(word(0));
    let codes = nibbles(12 + 16 * g, 0.0, 0.0);
    let ordered = Group(vec4u(codes.low.xy, codes.high.xy), vec4u(codes.low.zw, codes.high.zw), scales, vec2f());
    return looked_up(quads[FP4_VALUES / 4], ordered);
}

// 16 weights, from where each four have their magnitudes and from two bytes of signs. No magnitude is zero, so
// negating one carries nothing to the next.
fn with_signs(places: vec4u, signs: vec2u) -> vec4u {
    let magnitudes = vec4u(words[places.x], words[places.y], words[places.z], words[places.w]);
    let negative = spread(signs.xxyy >> vec4u(0, 4, 0, 4));
    return (magnitudes ^ (negative * 255)) + negative;
}

fn from_book(low: vec4u, high: vec4u, signs: vec4u, scales: vec2u, unit: f32) -> Group {
    let each = half_at(0) * vec2f(2 * (scales & vec2u(15)) + 1) * unit;
    return Group(with_signs(low, signs.xy), with_signs(high, signs.zw), each, vec2f());
}

// For books with entries of eight magnitudes.
fn from_wide_book(book: u32, entries: vec4u, signs: vec4u, scales: vec2u) -> Group {
    let starts = book + vec4u(0, 1, 0, 1);
    return from_book(starts + 2 * entries.xxyy, starts + 2 * entries.zzww, signs, scales, 0.125);
}

// Seven stored signs, and an eighth that makes the count of negatives even.
fn with_parity(bits: vec4u) -> vec4u {
    let seven = bits & vec4u(127);
    return seven | ((countOneBits(seven) & vec4u(1)) << vec4u(7));
}

fn sevens(bits: u32) -> vec4u {
    return with_parity(vec4u(bits) >> vec4u(0, 7, 14, 21));
}

fn each_byte(at: u32) -> vec4u {
    return unpack4xU8(four_bytes(at));
}

fn decode_iq2_xxs(g: u32) -> Group {
    let extra = four_bytes(6 + 8 * g);
    return from_wide_book(IQ2_XXS_BOOK, each_byte(2 + 8 * g), sevens(extra), vec2u(extra >> 28));
}

fn decode_iq2_xs(g: u32) -> Group {
    let each = vec2u(four_bytes(2 + 8 * g), four_bytes(6 + 8 * g)).xxyy >> vec4u(0, 16, 0, 16);
    let scales = vec2u(byte(66 + g)) >> vec2u(0, 4);
    return from_wide_book(IQ2_XS_BOOK, each & vec4u(511), with_parity(each >> vec4u(9)), scales);
}

fn decode_iq2_s(g: u32) -> Group {
    let entries = each_byte(2 + 4 * g) | ((vec4u(byte(66 + g)) << vec4u(8, 6, 4, 2)) & vec4u(0x300));
    return from_wide_book(IQ2_S_BOOK, entries, each_byte(34 + 4 * g), vec2u(byte(74 + g)) >> vec2u(0, 4));
}

fn decode_iq3_xxs(g: u32) -> Group {
    let extra = four_bytes(66 + 4 * g);
    let low = IQ3_XXS_BOOK + each_byte(2 + 8 * g);
    return from_book(low, IQ3_XXS_BOOK + each_byte(6 + 8 * g), sevens(extra), vec2u(extra >> 28), 0.25);
}

fn decode_iq3_s(g: u32) -> Group {
    let ninths = vec4u(byte(66 + g)) << vec4u(8, 7, 6, 5);
    let low = IQ3_S_BOOK + each_byte(2 + 8 * g) + (ninths & vec4u(256));
    let high = IQ3_S_BOOK + each_byte(6 + 8 * g) + ((ninths >> vec4u(4)) & vec4u(256));
    return from_book(low, high, each_byte(74 + 4 * g), vec2u(byte(106 + g / 2) >> (g % 2 * 4)), 1.0);
}
