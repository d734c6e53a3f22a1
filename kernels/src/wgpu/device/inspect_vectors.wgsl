// A workgroup checks one vector, or the formats' tables. `a.bounds` has where each starts and ends.

fn run() {
    let bounds = a.bounds + 2 * block.x;
    var balance = 0u;
    for (var at = words[bounds] + 4 * thread; at < words[bounds + 1]; at += 4 * THREADS) {
        balance += word_sum(quads[at / 4]);
    }
    settle(balance, a.entries + block.x);
}
