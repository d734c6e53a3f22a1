// Gated DeltaNet. A workgroup takes one value head through one sequence's rows. A thread holds the run of the matrix
// for one element of the value, and one channel each of the query, the key and the value.
//
// A head's record is its matrix, the convolution's last three inputs, and a checksum.

const HISTORY = THREADS * THREADS;
const CHECKSUM = HISTORY + 9 * THREADS;

var<workgroup> query: array<f32, THREADS>;
var<workgroup> key: array<f32, THREADS>;
var<private> run_of_matrix: array<vec4f, 32>;
// For the query, the key and the value: the inputs from the oldest to the row's own.
var<private> windows: array<vec4f, 3>;

fn history_at(record: u32, part: u32, age: u32) -> u32 {
    return record + HISTORY + (3 * age + part) * THREADS + thread;
}

fn restore(record: u32) {
    var balance = select(0u, kept[record + CHECKSUM], thread == 0);
    for (var four = 0u; four < 32u; four++) { // unrolled
        let quad = kept_quads[record / 4 + 32 * thread + four];
        balance += word_sum(quad);
        run_of_matrix[four] = bitcast<vec4f>(quad);
    }
    for (var part = 0u; part < 3u; part++) { // unrolled
        let at = vec3u(history_at(record, part, 0), history_at(record, part, 1), history_at(record, part, 2));
        let window = vec4u(0, kept[at.x], kept[at.y], kept[at.z]);
        balance += word_sum(window);
        windows[part] = bitcast<vec4f>(window);
    }
    settle(balance, a.entry);
}

fn save(record: u32) {
    var sum = 0u;
    for (var four = 0u; four < 32u; four++) { // unrolled
        let quad = bitcast<vec4u>(run_of_matrix[four]);
        sum += word_sum(quad);
        kept_quads[record / 4 + 32 * thread + four] = quad;
    }
    for (var part = 0u; part < 3u; part++) { // unrolled
        for (var age = 0u; age < 3u; age++) { // unrolled
            let bits = bitcast<u32>(windows[part][age + 1]);
            sum += bits;
            kept[history_at(record, part, age)] = bits;
        }
    }
    let total = fold(sum, WORD_SUM);
    if thread == 0 {
        kept[record + CHECKSUM] = 0 - total;
    }
}

fn key_four(four: u32) -> vec4f {
    return vec4f(key[4 * four], key[4 * four + 1], key[4 * four + 2], key[4 * four + 3]);
}

fn query_four(four: u32) -> vec4f {
    return vec4f(query[4 * four], query[4 * four + 1], query[4 * four + 2], query[4 * four + 3]);
}

// A device takes logarithms near one too coarsely for a small result.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small / 4.0)));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.03);
}

fn run() {
    let sequence = sequence_at(block.x);
    let head = a.first_head + block.y;
    let record = record_start(sequence.slot, block.y);
    let key_head = select(head / (a.value_heads / a.key_heads), head % a.key_heads, a.tiled != 0);
    let channels = vec3u(key_head, a.key_heads + key_head, 2 * a.key_heads + head) * THREADS + thread;
    if sequence.start > 0 {
        restore(record);
    }
    for (var row = 0u; row < sequence.rows; row++) {
        let start = a.input + (sequence.first_row + row) * a.input_pitch;
        var mixed: vec4f;
        for (var part = 0u; part < 3u; part++) { // unrolled
            windows[part] = vec4f(windows[part].yzw, load(start + channels[part]));
            mixed[part] = dot(windows[part], load4(a.convolution + 4 * channels[part]));
        }
        mixed.w = load(start + a.gates + head * THREADS + thread);
        mixed = silu(mixed);
        let decay = exp(load(a.rate + head) * softplus(load(start + a.alphas + head) + load(a.bias + head)));
        let beta = sigmoid(vec4f(load(start + a.betas + head))).x;
        query[thread] = mixed.x;
        key[thread] = mixed.y;
        // Their barriers serve `query` and `key` too.
        let query_scale = inverseSqrt((workgroup_sum(mixed.x * mixed.x) + 1e-6) * f32(THREADS));
        let key_scale = inverseSqrt(workgroup_sum(mixed.y * mixed.y) + 1e-6);

        var sums = vec4f();
        for (var four = 0u; four < 32u; four++) { // unrolled
            sums = fma(run_of_matrix[four], key_four(four), sums);
        }
        let change = key_scale * beta * (mixed.z - decay * key_scale * dot(sums, vec4f(1.0)));
        sums = vec4f();
        for (var four = 0u; four < 32u; four++) { // unrolled
            run_of_matrix[four] = fma(run_of_matrix[four], vec4f(decay), key_four(four) * change);
            sums = fma(run_of_matrix[four], query_four(four), sums);
        }
        let result = query_scale * dot(sums, vec4f(1.0));
        let scale = inverseSqrt(workgroup_sum(result * result) / f32(THREADS) + bitcast<f32>(a.epsilon));
        let at = a.output + ((sequence.first_row + row) * a.value_heads + head) * THREADS + thread;
        store(at, result * scale * load(a.norm + thread) * mixed.w);
        if row + 1 + sequence.guesses == sequence.rows {
            save(record);
        }
    }
}
