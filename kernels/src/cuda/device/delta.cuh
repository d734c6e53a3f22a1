// What the Gated DeltaNet kernels share. See `Recur` in `program.rs`.
//
// A prompt goes in chunks of 16 rows. Within one, with g the decays accumulated from its start, the rows'
// changes to the state are `solve * (v - g k·S)`, their results `g q·S + mix * changes`, and the state at its
// end `g S + sum(fade k ⊗ change)`. `solve` and `mix` do not depend on the state, so all chunks make theirs
// at once, and only products with the state remain to be done in order.
#pragma once
#include "operand.cuh"
#include "step.cuh"

constexpr int SIZE = 128, TAPS = 4, CHUNK = 16;
constexpr int QUERY = 0, KEY = 1, VALUE = 2;
constexpr int GATES = (2 * KEY_HEADS + VALUE_HEADS) * SIZE, ALPHAS = GATES + VALUE_HEADS * SIZE;
constexpr int BETAS = ALPHAS + (VALUE_HEADS + 15) / 16 * 16;
constexpr int REPEATS = VALUE_HEADS / KEY_HEADS;
constexpr float QUERY_SCALE = 0.08838834764831845f;  // 1 / sqrt(SIZE)

// What one slot keeps for one value head. Each has its own copy of its key head's history.
struct State {
    float matrix[SIZE][SIZE];  // by element of the value, then of the key
    float history[TAPS - 1][3][SIZE];
    u32 sums[4];  // together, the checksum
};

// A chunk's rows of one head in f16, as two slabs.
typedef uint4 HeadTile[2 * CHUNK * 8];

struct KeyChunk {
    HeadTile queries, keys;
};

struct ValueChunk {
    HeadTile values;
    f16 solve[CHUNK][CHUNK], mix[CHUNK][CHUNK];
    float decay[CHUNK], fade[CHUNK];
};

static_assert(sizeof(State) == STATE_BYTES && sizeof(KeyChunk) == KEY_CHUNK_BYTES &&
              sizeof(ValueChunk) == VALUE_CHUNK_BYTES);

struct Delta {
    const Step* step;
    const float* input;
    const float4* taps;
    const float *rate, *bias, *norm;
    State* states;
    u32* ledger;
    KeyChunk* key_chunks;
    ValueChunk* value_chunks;
    float* results;  // prefill: by row and head, before the norm
    Operand output;
    int pitch;
    float epsilon;
    int slot_states;  // of all layers, which lie together
    int prefill;

    INLINE const float* row(int index) const { return input + u64(index) * pitch; }
    INLINE State& state(int slot, int head) const { return states[u64(slot) * slot_states + head]; }
};

INLINE int key_head(int head) { return TILED ? head % KEY_HEADS : head / REPEATS; }
INLINE int value_head(int key_head, int repeat) {
    return TILED ? repeat * KEY_HEADS + key_head : key_head * REPEATS + repeat;
}

// Where a value head's query, key or value starts in a row.
INLINE int first_channel(int head, int part) {
    return (part * KEY_HEADS + (part == VALUE ? head : key_head(head))) * SIZE;
}

INLINE float convolve(float4 taps, float oldest, float older, float old, float own) {
    return silu(fmaf(taps.w, own, fmaf(taps.z, old, fmaf(taps.y, older, taps.x * oldest))));
}

// exp(rate * softplus(alpha)).
INLINE float decay_of(float rate, float alpha) {
    return expf(rate * (fmaxf(alpha, 0) + log1pf(expf(-fabsf(alpha)))));
}

INLINE int chunks_of(const Sequence& sequence) { return (sequence.rows + CHUNK - 1) / CHUNK; }

// The index in a `HeadTile` of one of a row's 16 chunks.
INLINE int head_chunk(u32 row, u32 chunk) { return chunk / 8 * CHUNK * 8 + slab_chunk(row, chunk % 8); }
