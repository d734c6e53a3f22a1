// Reads a segment of a matrix, as `weights.rs` lays it out. A format decodes the unit that was last chosen.

@group(1) @binding(0) var<storage, read> weights: array<u32>;

var<private> unit_start: u32;
var<private> held: array<u32, UNIT_WORDS>;

// Where the first word of one of an expert's rows is.
fn row_start(expert: u32, output: u32) -> u32 {
    let tile = expert * ((a.outputs + TILE - 1) / TILE) + output / TILE;
    return tile * TILE * (a.units * UNIT_WORDS + 1) + output % TILE;
}

fn row_checksum(row: u32) -> u32 {
    return weights[row + a.units * UNIT_WORDS * TILE];
}

fn choose_unit(row: u32, unit: u32) {
    unit_start = row + unit * UNIT_WORDS * TILE;
}

// Also returns the sum of its words. If `HELD`, the format then finds them in registers.
fn read_unit(row: u32, unit: u32) -> u32 {
    choose_unit(row, unit);
    var sum = 0u;
    for (var index = 0u; index < UNIT_WORDS; index++) { // unrolled
        let bits = weights[unit_start + index * TILE];
        sum += bits;
        if HELD {
            held[index] = bits;
        }
    }
    return sum;
}

fn word(index: u32) -> u32 {
    if HELD {
        return held[index];
    }
    return weights[unit_start + index * TILE];
}

// For kernels that take a unit a group at a time: the sum of that group's share of the words.
fn share_of_sum(group: u32) -> u32 {
    var sum = 0u;
    for (var index = group; index < UNIT_WORDS; index += GROUPS) {
        sum += word(index);
    }
    return sum;
}
