// Flash attention. A workgroup has `QUERIES` of one sequence's queries for one key-value head, and every
// `a.splits`th page, so a row's sums do not depend on how far other rows reach. It leaves a part for each query:
// its weighted values, its largest score and its total weight.
//
// For scores, a thread has one token and a quarter of the queries. For values, it has four elements, four queries
// and every `SLICES`th token.

const QUERIES = 4 * FOURS;
const COLUMNS = SIZE / 4;
const SLICES = THREADS / (COLUMNS * FOURS);

var<workgroup> queries: array<vec4f, QUERIES * COLUMNS>;
// By query and token: scores, and then weights. At the end, the sums of the slices.
var<workgroup> scores: array<f32, max(QUERIES * (PAGE + 1), 4 * THREADS)>;
var<workgroup> mosts: array<f32, QUERIES>;
var<workgroup> shrinks: array<f32, QUERIES>;
var<private> balance: u32;

fn score_at(query: u32, token: u32) -> u32 {
    return query * (PAGE + 1) + token;
}

fn token_scores(record: u32, token: u32, first_query: u32) -> array<f32, FOURS> {
    var sums: array<vec4f, FOURS>;
    var sum = kept[record + CHECKSUMS + token];
    for (var index = 0u; index < HEAD_WORDS / 4; index++) {
        let quad = kept_quads[(record + key_word(token, 4 * index)) / 4];
        sum += word_sum(quad);
        for (var part = 0u; part < QUAD_FOURS; part++) { // unrolled
            var key = halves(select(quad.xy, quad.zw, part == 1));
            if Q8 {
                key = vec4f(unpack4xI8(quad[part]));
            }
            for (var own = 0u; own < FOURS; own++) { // unrolled
                sums[own] = fma(key, queries[(first_query + own) * COLUMNS + index * QUAD_FOURS + part], sums[own]);
            }
        }
    }
    var scale = 1.0;
    if Q8 {
        let bits = kept[record + scale_word(token, 0)];
        sum += bits;
        scale = bitcast<f32>(bits);
    }
    balance += select(0u, sum, first_query == 0);
    var all: array<f32, FOURS>;
    for (var own = 0u; own < FOURS; own++) { // unrolled
        all[own] = ((sums[own].x + sums[own].y) + (sums[own].z + sums[own].w)) * scale;
    }
    return all;
}

fn value_four(record: u32, token: u32, column: u32, counted: bool) -> vec4f {
    let at = record + value_word(token, column * HEAD_WORDS / COLUMNS);
    let pair = vec2u(kept[at], kept[select(at + 1, record + scale_word(token, 1), Q8)]);
    balance += select(0u, pair.x + select(pair.y, 0u, Q8 && column > 0), counted);
    if Q8 {
        return vec4f(unpack4xI8(pair.x)) * bitcast<f32>(pair.y);
    }
    return halves(pair);
}

fn run() {
    let sequence = sequence_at(block.z / a.splits);
    let split = block.z % a.splits;
    // Queries are counted through the sequence's rows, with `a.group` in each.
    let first = block.x * QUERIES;
    let last = min(first + QUERIES, sequence.rows * a.group) - 1;
    let end = sequence.start + last / a.group + 1;
    if first > last || split * PAGE >= end {
        return;
    }
    let first_head = sequence.first_row * a.queries + (a.first_head + block.y) * a.group;
    for (var index = thread; index < QUERIES * COLUMNS; index += THREADS) {
        let query = min(first + index / COLUMNS, last);
        let head = first_head + query / a.group * a.queries + query % a.group;
        queries[index] = load4(a.turned + head * SIZE + index % COLUMNS * 4);
    }
    workgroupBarrier();

    let token = thread % PAGE;
    let scored = thread / PAGE * FOURS;
    let column = thread % COLUMNS;
    let weighed = thread / COLUMNS % FOURS * 4;
    let slice = thread / (COLUMNS * FOURS);
    var most = LOWEST;
    var total = 0.0;
    var sums: array<vec4f, 4>;
    for (var page = split; page * PAGE < end; page += a.splits) {
        let record = record_start(words[sequence.pages + page], block.y);
        let tokens = min(end - page * PAGE, PAGE);
        var own_scores: array<f32, FOURS>;
        if token < tokens {
            own_scores = token_scores(record, token, scored);
        }
        for (var own = 0u; own < FOURS; own++) { // unrolled
            let seen = token < tokens && page * PAGE + token <= sequence.start + (first + scored + own) / a.group;
            own_scores[own] = select(LOWEST, own_scores[own], seen);
            scores[score_at(scored + own, token)] = own_scores[own];
        }
        workgroupBarrier();
        if thread < QUERIES {
            let before = most;
            for (var other = 0u; other < PAGE; other++) {
                most = max(most, scores[score_at(thread, other)]);
            }
            mosts[thread] = most;
            shrinks[thread] = select(exp(before - most), 1.0, before == most);
        }
        workgroupBarrier();
        for (var own = 0u; own < FOURS; own++) { // unrolled
            let weight = exp(own_scores[own] - mosts[scored + own]);
            scores[score_at(scored + own, token)] = select(weight, 0.0, own_scores[own] == LOWEST);
        }
        workgroupBarrier();
        if thread < QUERIES {
            var weights = 0.0;
            for (var other = 0u; other < PAGE; other++) {
                weights += scores[score_at(thread, other)];
            }
            total = total * shrinks[thread] + weights;
        }
        if slice < SLICES {
            for (var own = 0u; own < 4u; own++) { // unrolled
                sums[own] *= shrinks[weighed + own];
            }
            for (var other = slice; other < tokens; other += SLICES) {
                let value = value_four(record, other, column, weighed == 0);
                for (var own = 0u; own < 4u; own++) { // unrolled
                    sums[own] = fma(value, vec4f(scores[score_at(weighed + own, other)]), sums[own]);
                }
            }
        }
        workgroupBarrier();
    }
    settle(balance, a.entry);

    if thread < QUERIES && first + thread <= last {
        store4(part_start(first_head, first + thread, split) + SIZE, vec4f(most, total, 0.0, 0.0));
    }
    for (var own = 0u; own < 4u; own++) { // unrolled
        let sum = across_slices(sums[own]);
        if slice == 0 && first + weighed + own <= last {
            store4(part_start(first_head, first + weighed + own, split) + 4 * column, sum);
        }
    }
}

fn part_start(first_head: u32, query: u32, split: u32) -> u32 {
    return a.parts + ((first_head + query / a.group * a.queries + query % a.group) * a.splits + split) * (SIZE + 4);
}

// The first slice gets the sum of all.
fn across_slices(own: vec4f) -> vec4f {
    var sum = own;
    if SLICES > 1 {
        for (var next = 0u; next < 4u; next++) { // unrolled
            scores[next * THREADS + thread] = own[next];
        }
        workgroupBarrier();
        for (var slice = 1u; slice < SLICES && thread < COLUMNS * FOURS; slice++) {
            let at = slice * COLUMNS * FOURS + thread;
            sum += vec4f(scores[at], scores[at + THREADS], scores[at + 2 * THREADS], scores[at + 3 * THREADS]);
        }
        workgroupBarrier();
    }
    return sum;
}
