// What the plain attention kernels share. They follow `reference/`, and use none of the fast kernels'
// arithmetic.
#pragma once
#include "cache.cuh"

// Head `index` of a row's queries, keys and values, normed and turned, as a pair from each slab for each
// lane.
INLINE void read_head(const Attention& job, int row, int index, float2 (&pairs)[HEAD_SLABS]) {
    const float* head = job.head(row, index);
    const bool query = index < QUERY_HEADS, value = index >= QUERY_HEADS + KV_HEADS;
    const float* norm = value ? nullptr : query ? job.query_norm : job.key_norm;
    float squares = 0;
    for (int i = lane(); i < HEAD_SIZE; i += 32) squares += head[i] * head[i];
    const float scale =
        rsqrtf(across_lanes(squares, Add()) / HEAD_SIZE + (query ? job.query_epsilon : job.key_epsilon));
    auto normed = [&](int i) { return norm ? head[i] * scale * norm[i] : head[i]; };
    auto turned = [&](int i) {
        if (i >= HEAD_SIZE) return 0.0f;
        if (value || i >= 2 * ROPE_PAIRS) return normed(i);
        float2 turn = job.turns[row * ROPE_PAIRS + i % ROPE_PAIRS];
        return normed(i) * turn.x +
               (i < ROPE_PAIRS ? -normed(i + ROPE_PAIRS) : normed(i - ROPE_PAIRS)) * turn.y;
    };
    UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) {
        pairs[slab] = {turned(64 * slab + 2 * lane()), turned(64 * slab + 2 * lane() + 1)};
    }
}

constexpr int ROUND_TOKENS = 128;

// One token of a tile.
struct Token {
    static constexpr int WORD_VALUES = Q8 ? 4 : 2, CHUNKS = STORED_CHUNKS / PAGE_TOKENS;
    uint4* tile;
    int index;
    float scale;
    u32 sum;  // of its chunks

    INLINE Token(const Attention& job, const u32* pages, int position, int kv_head, int kind)
        : tile(job.tile(pages[position / PAGE_TOKENS], kv_head, kind)), index(position % PAGE_TOKENS) {
        scale = Q8 ? scales_of(tile)[index] : 1;
        sum = job.tile_sums(pages[position / PAGE_TOKENS], kv_head, kind)[index] -
              (Q8 ? __float_as_uint(scale) : 0);
    }

    INLINE uint4 chunk(int at) const { return tile[stored_chunk(index, at)]; }
    INLINE u32 word(int at) const {
        return reinterpret_cast<u32*>(tile + stored_chunk(index, at / 4))[at % 4];
    }
    INLINE float value(u32 word, int i) const {
        return Q8 ? (int(word >> 8 * i & 255) - 128) * scale : widen(word >> 16 * i);
    }
};

// One split's weighted values for one query, then its largest score and its total weight. `slot` counts the
// rows that the launch has, and `query` the query heads.
INLINE float* partial(const Attention& job, int slot, int query, int split) {
    int heads = job.audit ? GROUP : QUERY_HEADS;
    return job.partials + ((slot * heads + query) * job.splits + split) * (HEAD_SIZE + 2);
}

// Takes a pair of a head's results, which are still to be divided by `total`.
INLINE void finish(const Attention& job, int row, int head, int column, float2 pair, float total) {
    const float2 gates = job.gates(row, head * HEAD_SIZE + column);
    if (job.prefill) {
        job.write<true>(row, head * HEAD_SIZE + column, pair, 1 / total, gates);
    } else {
        job.write<false>(row, head * HEAD_SIZE + column, pair, 1 / total, gates);
    }
}
