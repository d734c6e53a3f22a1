// Attention for one head of one row, from the row's own input and the cache. It takes the place of a kernel that
// has failed an audit, and leaves one part as that would. For a tap it also leaves the row's entry before that.
//
// In each round a thread scores one token, and then adds all of the round's tokens to one element.

var<workgroup> query: array<f32, THREADS>;
var<workgroup> scores: array<f32, THREADS>;

fn record_of(row: Row, position: u32) -> u32 {
    return record_start(words[row.pages + position / PAGE], (a.first_query + block.y) / a.group - a.first_head);
}

fn stored(record: u32, token: u32, element: u32, side: u32) -> f32 {
    let index = element * HEAD_WORDS / SIZE;
    let bits = kept[record + select(key_word(token, index), value_word(token, index), side == 1)];
    if Q8 {
        return f32(unpack4xI8(bits)[element % 4]) * bitcast<f32>(kept[record + scale_word(token, side)]);
    }
    return unpack2x16float(bits)[element % 2];
}

fn check(record: u32, token: u32) {
    var sum = kept[record + CHECKSUMS + token];
    for (var index = 0u; index < HEAD_WORDS; index++) {
        sum += kept[record + key_word(token, index)] + kept[record + value_word(token, index)];
    }
    if Q8 {
        sum += kept[record + scale_word(token, 0)] + kept[record + scale_word(token, 1)];
    }
    if sum != 0 {
        report(a.entry);
    }
}

fn normed(start: u32, element: u32) -> f32 {
    if a.query_norm == 0 {
        return load(start + element);
    }
    var squares = 0.0;
    for (var other = start; other < start + SIZE; other += 4) {
        squares += dot(load4(other), load4(other));
    }
    return load(start + element) / sqrt(squares / f32(SIZE) + bitcast<f32>(a.query_epsilon))
        * load(a.query_norm + element);
}

fn turned(row: Row, start: u32, element: u32) -> f32 {
    if element >= 2 * a.pairs {
        return normed(start, element);
    }
    let pair = element % a.pairs;
    let both = vec2f(normed(start, pair), normed(start, pair + a.pairs));
    let turn = vec2f(load(row.turns + 2 * pair), load(row.turns + 2 * pair + 1));
    return select(both.y * turn.x + both.x * turn.y, both.x * turn.x - both.y * turn.y, element < a.pairs);
}

fn run() {
    let row = row_at(a.first_row + block.x);
    let head = a.first_query + block.y;
    let element = thread % SIZE;
    query[thread] = turned(row, a.qkv + (a.first_row + block.x) * a.qkv_pitch + head * SIZE, element);
    workgroupBarrier();
    var most = LOWEST;
    var total = 0.0;
    var sum = 0.0;
    for (var first = 0u; first <= row.position; first += THREADS) {
        let tokens = min(row.position + 1 - first, THREADS);
        if thread < tokens {
            let record = record_of(row, first + thread);
            var score = 0.0;
            for (var other = 0u; other < SIZE; other++) {
                score += query[other] * stored(record, thread % PAGE, other, 0);
            }
            scores[thread] = score * bitcast<f32>(a.scale);
            check(record, thread % PAGE);
        }
        workgroupBarrier();
        for (var token = 0u; token < tokens && thread < SIZE; token++) {
            let before = most;
            most = max(most, scores[token]);
            let shrink = exp(before - most);
            let weight = exp(scores[token] - most);
            total = total * shrink + weight;
            sum = sum * shrink + weight * stored(record_of(row, first + token), token % PAGE, element, 1);
        }
        workgroupBarrier();
    }
    if thread >= SIZE {
        return;
    }
    var part = a.parts + (block.x * a.queries + head) * (SIZE + 4);
    if a.tapped != 0 {
        let record = record_of(row, row.position);
        for (var side = 0u; side < 2; side++) {
            store(a.tapped + side * SIZE + element, stored(record, row.position % PAGE, element, side));
        }
        part = a.tapped + 2 * SIZE;
    }
    store(part + element, sum / total);
    if thread == 0 {
        store4(part + SIZE, vec4f(0.0, 1.0, 0.0, 0.0));
    }
}
