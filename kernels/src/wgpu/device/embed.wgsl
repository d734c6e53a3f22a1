// A workgroup for each row of the batch, and a thread for each group of its token's embedding.

fn run() {
    var token = row_at(block.x).token;
    if token >= OF_SLOT {
        token = words[a.last_sampled + token - OF_SLOT];
    }
    token -= a.first_output;
    if token >= a.outputs {
        return;
    }
    let row = row_start(0, token);
    var balance = select(0u, row_checksum(row), thread == 0);
    for (var group = thread; group < a.units * GROUPS; group += THREADS) {
        choose_unit(row, group / GROUPS);
        balance += share_of_sum(group % GROUPS);
        var all = values(group % GROUPS);
        for (var column = 32 * group; column < min(32 * group + 32, a.width); column++) {
            store(a.output + block.x * a.width + column, all[column / 4 % 8][column % 4] * bitcast<f32>(a.scale));
        }
    }
    settle(balance, a.entry);
}
