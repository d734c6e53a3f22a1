// A group of the unit times a group of the operand's floats.

fn group_product(index: u32, inputs: u32) -> f32 {
    var all = values(index);
    var sums: vec4f;
    for (var four = 0u; four < 8u; four++) { // unrolled
        sums += all[four] * load4(a.input + 32 * inputs + 4 * four);
    }
    return (sums.x + sums.y) + (sums.z + sums.w);
}
