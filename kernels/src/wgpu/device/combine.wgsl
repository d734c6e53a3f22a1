// Adds a row's weighted choices to its residual in their order, and empties the experts' lists.

fn run() {
    if block.x == 0 && block.y == 0 {
        for (var expert = thread; expert <= a.count; expert += THREADS) {
            words[a.counts + expert] = 0;
        }
    }
    let column = block.y * THREADS + thread;
    if column < a.width {
        var total = 0.0;
        for (var entry = block.x * a.choices; entry < (block.x + 1) * a.choices; entry++) {
            total += load(a.routes + 2 * entry + 1) * load(a.input + entry * a.width + column);
        }
        let at = a.output + block.x * a.width + column;
        store(at, load(at) + total);
    }
}
