// Makes an operand from rows of gates and ups, or without `GATED` from rows as they are. A thread has 16 values.

fn run() {
    let entry = block.x;
    let index = block.y * THREADS + thread;
    if index >= a.pitch / 16 || entry % a.choices - a.first_choice >= a.own_choices {
        return;
    }
    var results: mat4x4f;
    for (var four = 0u; four < 4u; four++) { // unrolled
        let column = 16 * index + 4 * four;
        if column < a.width {
            let at = a.input + entry * a.input_pitch + column;
            var x = load4(at);
            if GATED {
                x = silu(x) * load4(at + a.ups);
            }
            results[four] = within(x, column);
        }
    }
    emit(entry, index, results);
}
