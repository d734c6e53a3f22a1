// What every kernel starts with: the workspace, the step that lies in it, and the verdict.
//
// The host writes each kernel's constants and its `Arguments`. An address is an index of `words`.

@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<storage, read_write> quads: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> counters: array<atomic<u32>>;

var<immediate> a: Arguments;
var<private> thread: u32;
var<private> block: vec3u;

const LOWEST = -3.0e38;

fn load(at: u32) -> f32 {
    return bitcast<f32>(words[at]);
}

fn store(at: u32, value: f32) {
    words[at] = bitcast<u32>(value);
}

// These take an address that is a multiple of four.
fn load4(at: u32) -> vec4f {
    return bitcast<vec4f>(quads[at / 4]);
}

fn store4(at: u32, values: vec4f) {
    quads[at / 4] = bitcast<vec4u>(values);
}

fn load16(at: u32) -> mat4x4f {
    return mat4x4f(load4(at), load4(at + 4), load4(at + 8), load4(at + 12));
}

// `step.rs` has the same two structures.
struct Sequence { first_row: u32, rows: u32, start: u32, slot: u32, pages: u32, guesses: u32 }
struct Row { token: u32, position: u32, pages: u32, turns: u32 }

fn sequence_at(index: u32) -> Sequence {
    let first = quads[SEQUENCES / 4 + 2 * index];
    let rest = quads[SEQUENCES / 4 + 2 * index + 1];
    return Sequence(first.x, first.y, first.z, first.w, rest.x, rest.y);
}

fn row_at(index: u32) -> Row {
    let row = quads[ROWS / 4 + index];
    return Row(row.x, row.y, row.z, row.w);
}

// As bits, since a compiler may assume that floats are finite. What is not finite is then the largest.
fn magnitude(value: f32) -> u32 {
    return bitcast<u32>(value) & 0x7fffffff;
}

fn peak_of(values: vec4f) -> u32 {
    return max(max(magnitude(values.x), magnitude(values.y)), max(magnitude(values.z), magnitude(values.w)));
}

fn is_finite(value: f32) -> bool {
    return magnitude(value) < 0x7f800000;
}

// Orders floats, with the two zeros equal. It orders NaNs too, so that any row has a largest.
fn rank_of(bits: u32) -> u32 {
    return select(bits | 0x80000000, ~bits, bits > 0x80000000);
}

fn word_sum(quad: vec4u) -> u32 {
    return quad.x + quad.y + quad.z + quad.w;
}

fn halves(pair: vec2u) -> vec4f {
    return vec4f(unpack2x16float(pair.x), unpack2x16float(pair.y));
}

fn sigmoid(x: vec4f) -> vec4f {
    return 1.0 / (1.0 + exp(-x));
}

fn silu(x: vec4f) -> vec4f {
    return x * sigmoid(x);
}

// The ways to `fold` one word from each thread. All threads of a workgroup call it, and all get the result.
const FLOAT_SUM = 0u;
const WORD_SUM = 1u;
const LARGEST = 2u;

fn joined(left: u32, right: u32, how: u32) -> u32 {
    if how == FLOAT_SUM {
        return bitcast<u32>(bitcast<f32>(left) + bitcast<f32>(right));
    }
    return select(max(left, right), left + right, how == WORD_SUM);
}

fn workgroup_sum(value: f32) -> f32 {
    return bitcast<f32>(fold(bitcast<u32>(value), FLOAT_SUM));
}

fn report(entry: u32) {
    atomicOr(&counters[entry], 1u);
}

// Checksums are stored negated, so what a workgroup has read, with its checksums, comes to zero.
fn settle(balance: u32, entry: u32) {
    if fold(balance, WORD_SUM) != 0 && thread == 0 {
        report(entry);
    }
}
