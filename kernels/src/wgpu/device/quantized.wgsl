// What the formats with integer codes share. Each has one routine, from the index of a group in the unit.

// 32 values in two halves, each `code * scale + offset`. A word has four codes, as signed bytes.
struct Group { low: vec4u, high: vec4u, scales: vec2f, offsets: vec2f }

// These take a place in the unit, in bytes.
fn byte(at: u32) -> u32 {
    return (word(at / 4) >> (at % 4 * 8)) & 0xff;
}

fn two_bytes(at: u32) -> u32 {
    return byte(at) | (byte(at + 1) << 8);
}

fn four_bytes(at: u32) -> u32 {
    let shift = at % 4 * 8;
    if shift == 0 {
        return word(at / 4);
    }
    return (word(at / 4) >> shift) | (word(at / 4 + 1) << ((32 - shift) % 32));
}

fn half_at(at: u32) -> f32 {
    return unpack2x16float(two_bytes(at)).x;
}

// The same bits of each of 16 bytes.
fn fields(at: u32, shift: u32, mask: u32) -> vec4u {
    let all = vec4u(four_bytes(at), four_bytes(at + 4), four_bytes(at + 8), four_bytes(at + 12));
    return (all >> vec4u(shift)) & vec4u(mask * 0x01010101);
}

// Each of the four lowest bits goes to a byte of its own.
fn spread(bits: vec4u) -> vec4u {
    return ((bits & vec4u(15)) * 0x00204081) & vec4u(0x01010101);
}

fn nibbles(at: u32, scale: f32, offset: f32) -> Group {
    return Group(fields(at, 0, 15), fields(at, 4, 15), vec2f(scale), vec2f(offset));
}

fn with_bits(group: Group, low: vec4u, high: vec4u, shift: u32) -> Group {
    let up = vec4u(shift);
    return Group(group.low | (low << up), group.high | (high << up), group.scales, group.offsets);
}

// The 32 values of one of the unit's groups.
fn values(index: u32) -> array<vec4f, 8> {
    let group = DECODE(index);
    var all: array<vec4f, 8>;
    for (var four = 0u; four < 4u; four++) { // unrolled
        all[four] = vec4f(unpack4xI8(group.low[four])) * group.scales.x + group.offsets.x;
        all[four + 4] = vec4f(unpack4xI8(group.high[four])) * group.scales.y + group.offsets.y;
    }
    return all;
}
