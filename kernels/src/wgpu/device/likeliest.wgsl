// Finds each draw's likeliest token, so that a greedy sequence's next step need not wait for the host. Each of
// `THREADS` workgroups leaves the best of its share, and the `LAST` launch takes the best of those.

fn run() {
    let shares = a.shares + 2 * THREADS * block.x;
    var rank = 0u;
    var token = 0u;
    if LAST {
        rank = words[shares + 2 * thread];
        token = words[shares + 2 * thread + 1];
    } else {
        for (var other = block.y * THREADS + thread; other < a.vocab; other += THREADS * THREADS) {
            let own = rank_of(words[a.logits + block.x * a.vocab + other]);
            token = select(token, other, own > rank);
            rank = max(rank, own);
        }
    }
    let best = fold(rank, LARGEST);
    let first = ~fold(select(0u, ~token, rank == best), LARGEST);
    if thread > 0 {
        return;
    }
    if !LAST {
        words[shares + 2 * block.y] = best;
        words[shares + 2 * block.y + 1] = first;
    } else if words[DRAWN_SLOTS + block.x] != NO_SLOT {
        words[a.last_sampled + words[DRAWN_SLOTS + block.x]] = first;
    }
}
