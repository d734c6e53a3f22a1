// What the products share. An entry is a row of the batch, or for experts one of a row's choices.

// Which of the segment's experts an entry takes. It is `a.experts` or more if another segment has that one.
fn expert_of(entry: u32) -> u32 {
    if a.routes == 0 {
        return 0;
    }
    return words[a.routes + 2 * entry] - a.first_expert;
}

// Where an entry's inputs are among the operand's values.
fn first_input(entry: u32) -> u32 {
    return entry / a.entries_per_input * a.pitch;
}

fn deliver(entry: u32, output: u32, product: f32) {
    let column = a.first_output + output;
    let at = a.output + entry * a.output_pitch + column;
    var result = product;
    if a.bias != 0 {
        result += load(a.bias + column);
    }
    if a.adds != 0 {
        result += load(at);
    }
    store(at, result);
}
