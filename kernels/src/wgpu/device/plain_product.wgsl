// What takes the place of a product that has failed an audit. A thread makes one output by itself.

fn run() {
    let expert = expert_of(block.x);
    let output = block.y * THREADS + thread;
    if expert >= a.experts || output >= a.outputs {
        return;
    }
    let row = row_start(expert, output);
    var total = 0.0;
    var balance = row_checksum(row);
    for (var group = 0u; group < a.units * GROUPS; group++) {
        choose_unit(row, group / GROUPS);
        balance += share_of_sum(group % GROUPS);
        var all = values(group % GROUPS);
        for (var four = 0u; four < 8; four++) {
            total += dot(all[four], load4(a.input + first_input(block.x) + 32 * group + 4 * four));
        }
    }
    if balance != 0 {
        report(a.entry);
    }
    deliver(block.x, output, total);
}
