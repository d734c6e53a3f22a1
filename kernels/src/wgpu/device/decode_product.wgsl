// A workgroup multiplies one entry by one tile. A thread has one row of it and every `SLICES`th unit, so threads
// side by side read words side by side, and the same inputs. The entries of a tile run together and share its
// way through the device's cache.

const SLICES = THREADS / TILE;

var<workgroup> parts: array<f32, THREADS>;

fn run() {
    let expert = expert_of(block.x);
    if expert >= a.experts {
        return;
    }
    let output = block.y * TILE + thread % TILE;
    let row = row_start(expert, output);
    let first = first_input(block.x) / 32;
    var total = 0.0;
    var balance = 0u;
    if thread < TILE {
        balance = row_checksum(row);
    }
    for (var unit = thread / TILE; unit < a.units; unit += SLICES) {
        balance += read_unit(row, unit);
        for (var group = 0u; group < GROUPS; group++) { // unrolled
            total += group_product(group, first + unit * GROUPS + group);
        }
    }
    parts[thread] = total;
    // Its barrier serves `parts` too.
    settle(balance, a.entry);
    if thread < TILE && output < a.outputs {
        for (var slice = 1u; slice < SLICES; slice++) {
            total += parts[slice * TILE + thread];
        }
        deliver(block.x, output, total);
    }
}
