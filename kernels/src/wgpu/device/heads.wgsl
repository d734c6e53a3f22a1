// Norms and turns one head of one row, and a thread has four of its elements. Queries go to the workspace, and keys
// with their values to the cache.

var<workgroup> normed: array<vec4f, THREADS>;

fn element(index: u32) -> f32 {
    return normed[index / 4][index % 4];
}

// Devices may round towards zero as they pack, so this first rounds to the nearest.
fn nearest_halves(x: vec4f) -> vec2u {
    let bits = bitcast<vec4u>(x);
    let rounded = (bits + 0xfff + ((bits >> vec4u(13)) & vec4u(1))) & vec4u(0xffffe000);
    let exact = bitcast<vec4f>(select(rounded, bits, (bits & vec4u(0x7fffffff)) > vec4u(0x7f800000)));
    return vec2u(pack2x16float(exact.xy), pack2x16float(exact.zw));
}

// Returns the sum of the words that this thread wrote.
fn keep(x: vec4f, record: u32, token: u32, side: u32) -> u32 {
    let index = thread * HEAD_WORDS * 4 / SIZE;
    let at = record + select(key_word(token, index), value_word(token, index), side == 1);
    var pair = vec2u();
    if Q8 {
        let scale = bitcast<f32>(max(fold(peak_of(x), LARGEST), magnitude(1e-30))) / 127.0;
        pair.x = pack4xI8(vec4i(round(x / scale)));
        if thread == 0 {
            pair.y = bitcast<u32>(scale);
            kept[record + scale_word(token, side)] = pair.y;
        }
    } else {
        pair = nearest_halves(x);
    }
    if 4 * thread >= SIZE {
        return 0;
    }
    kept[at] = pair.x;
    if !Q8 {
        kept[at + 1] = pair.y;
    }
    return pair.x + pair.y;
}

fn own_four(start: u32) -> vec4f {
    return select(vec4f(), load4(start + min(4 * thread, SIZE - 4)), 4 * thread < SIZE);
}

fn run() {
    let row = row_at(block.x);
    let is_key = block.y == a.group;
    let kv_head = a.first_head + block.z;
    let head = select(kv_head * a.group + block.y, a.queries + kv_head, is_key);
    let start = a.qkv + block.x * a.qkv_pitch + head * SIZE;
    var x = own_four(start);
    if a.query_norm != 0 {
        let epsilon = bitcast<f32>(select(a.query_epsilon, a.key_epsilon, is_key));
        let weight = own_four(select(a.query_norm, a.key_norm, is_key));
        x = x * inverseSqrt(workgroup_sum(dot(x, x)) / f32(SIZE) + epsilon) * weight;
    }
    normed[thread] = x;
    workgroupBarrier();
    for (var next = 0u; next < 4u; next++) { // unrolled
        let index = 4 * thread + next;
        if index < 2 * a.pairs {
            let turn = row.turns + 2 * (index % a.pairs);
            let other = element((index + a.pairs) % (2 * a.pairs));
            x[next] = x[next] * load(turn) + select(other, -other, index < a.pairs) * load(turn + 1);
        }
    }
    if is_key {
        let record = record_start(words[row.pages + row.position / PAGE], block.z);
        let token = row.position % PAGE;
        let sum = keep(x, record, token, 0) + keep(own_four(start + a.kv_heads * SIZE), record, token, 1);
        let total = fold(sum, WORD_SUM);
        if thread == 0 {
            kept[record + CHECKSUMS + token] = 0 - total;
        }
    } else if 4 * thread < SIZE {
        store4(a.turned + (block.x * a.queries + head) * SIZE + 4 * thread, x * bitcast<f32>(a.scale));
    }
}
