// A group of the unit times a group of the operand's integers.

fn packed_dot(x: vec4u, y: vec4u) -> i32 {
    return dot4I8Packed(x.x, y.x) + dot4I8Packed(x.y, y.y) + dot4I8Packed(x.z, y.z) + dot4I8Packed(x.w, y.w);
}

fn half_product(codes: vec4u, quad: u32) -> f32 {
    return f32(256 * packed_dot(codes, quads[quad]) + packed_dot(codes, quads[quad + 1]));
}

fn group_product(index: u32, inputs: u32) -> f32 {
    let group = DECODE(index);
    let quad = a.packed / 4 + 5 * inputs;
    let factors = bitcast<vec4f>(quads[quad + 4]);
    let products = vec2f(half_product(group.low, quad), half_product(group.high, quad + 2));
    return dot(products * factors.xy, group.scales) + dot(factors.zw, group.offsets);
}
