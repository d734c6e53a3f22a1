// E4M3 has no infinities, and one NaN of each sign.
fn e4m3(codes: vec4u) -> vec4f {
    let size = codes & vec4u(0x7f);
    let normal = select((size << vec4u(20)) + (120u << 23), vec4u(0x7fc00000), size == vec4u(0x7f));
    let bits = select(normal, bitcast<vec4u>(vec4f(size) / 512.0), size < vec4u(8));
    return bitcast<vec4f>(bits | ((codes & vec4u(0x80)) << vec4u(24)));
}
