// The arguments of every attention kernel, and the layout of the cache.
//
// For each page and key-value head, the cache holds a tile of keys and then a tile of values. A tile is 64
// tokens by the head size, padded with zeros to whole slabs. In f16 those are slabs as `slab_chunk` has them.
// In Q8 a slab is 64 bytes for each token in turn, and the tokens' scales follow the slabs. Each token of a
// tile has a checksum.
#pragma once
#include "operand.cuh"
#include "step.cuh"

constexpr int GROUP = QUERY_HEADS / KV_HEADS;
constexpr int HEAD_SLABS = (HEAD_SIZE + 63) / 64;
// The 16-byte chunks of a tile's slabs in f16, and as they are stored.
constexpr int TILE_CHUNKS = HEAD_SLABS * PAGE_TOKENS * 8, STORED_CHUNKS = Q8 ? TILE_CHUNKS / 2 : TILE_CHUNKS;
constexpr int KEYS = 0, VALUES = 1;

struct Attention {
    const Step* step;
    const float* qkv;
    const float2* turns;
    const float *query_norm, *key_norm;  // null if heads are not normed
    uint4* cache;
    u32* cache_sums;
    u32* ledger;
    u32* queries;     // prefill: f16 pairs by row and head
    float* partials;  // decode: each split's weighted values, then its maximum and its total weight
    Operand output;
    int qkv_pitch;
    float query_epsilon, key_epsilon;

    // For the plain kernels.
    int prefill;
    int splits;  // zero if there is one, which needs no merging
    int audited_row, audited_head, unused;
    float*
        audit;  // if not null, takes that row's cache entry and then that head's result, in place of `output`

    INLINE const float* head(int row, int index) const {
        return qkv + u64(row) * qkv_pitch + index * HEAD_SIZE;
    }

    // The gates for a pair of a row's results, from an even column.
    INLINE float2 gates(int row, int column) const {
        if (!GATED) return {};
        return __ldcg(reinterpret_cast<const float2*>(head(row, QUERY_HEADS + 2 * KV_HEADS) + column));
    }

    template <bool PREFILL>
    INLINE void write(int row, int column, float2 pair, float scale, float2 gates) const {
        float2 scales =
            GATED ? float2{scale * sigmoid(gates.x), scale * sigmoid(gates.y)} : float2{scale, scale};
        *reinterpret_cast<u32*>(output.at<PREFILL>(row, place_of<PREFILL>(column))) =
            pack(pair.x * scales.x, pair.y * scales.y);
    }

    INLINE u64 tile_index(u32 page, int kv_head, int kind) const {
        return (u64(page) * KV_HEADS + kv_head) * 2 + kind;
    }
    INLINE uint4* tile(u32 page, int kv_head, int kind) const {
        return cache + tile_index(page, kv_head, kind) * (STORED_CHUNKS + (Q8 ? PAGE_TOKENS / 4 : 0));
    }
    INLINE u32* tile_sums(u32 page, int kv_head, int kind) const {
        return cache_sums + tile_index(page, kv_head, kind) * PAGE_TOKENS;
    }
};

// The index of a row's chunk in an f16 tile of ROWS rows.
template <int ROWS>
INLINE int tile_chunk(u32 row, u32 chunk) {
    return chunk / 8 * ROWS * 8 + slab_chunk(row, chunk % 8);
}

// The index of a token's chunk in a stored tile.
INLINE int stored_chunk(u32 token, u32 chunk) {
    return Q8 ? (chunk / 4 * PAGE_TOKENS + token) * 4 + chunk % 4 : tile_chunk<PAGE_TOKENS>(token, chunk);
}

INLINE float* scales_of(uint4* tile) { return reinterpret_cast<float*>(tile + STORED_CHUNKS); }

// Stores one token of a tile from a warp whose lanes each have one pair from each slab. In Q8, `values`
// become the integers that are stored, and their scale is returned.
INLINE float store_token(const Attention& job, u32 page, int kv_head, int kind, int token,
                         float2 (&values)[HEAD_SLABS], bool really = true) {
    float most = 0, strange = 0;
    UNROLL for (float2 x : values) most = fmaxf(most, fmaxf(fabsf(x.x), fabsf(x.y))),
                                   strange += x.x * 0 + x.y * 0;
    // `strange` carries a NaN, which a maximum and an integer would both lose.
    const float scale =
        Q8 ? fmaxf(across_lanes(most, Max()), 0x1p-126f) / 127 + across_lanes(strange, Add()) : 1;
    uint4* tile = job.tile(page, kv_head, kind);
    u32 sum = Q8 && lane() == 0 ? __float_as_uint(scale) : 0;
    UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) {
        float2& x = values[slab];
        if (Q8) {
            x = {rintf(x.x / scale), rintf(x.y / scale)};
            u32 bytes = u8(int(x.x) + 128) | u8(int(x.y) + 128) << 8;
            if (really)
                reinterpret_cast<f16*>(tile + stored_chunk(token, slab * 4 + lane() / 8))[lane() % 8] = bytes;
            sum += bytes << lane() % 2 * 16;
        } else {
            u32 pair = pack(x.x, x.y);
            if (really)
                reinterpret_cast<u32*>(tile + stored_chunk(token, slab * 8 + lane() / 4))[lane() % 4] = pair;
            sum += pair;
        }
    }
    sum = across_lanes(sum, Add());
    if (really && lane() == 0) {
        job.tile_sums(page, kv_head, kind)[token] = sum;
        if (Q8) scales_of(tile)[token] = scale;
    }
    return scale;
}
