// What the attention kernels share: the cache's layout, a head's way into it, and flash attention's step.
//
// For each page and key-value head, the cache holds a tile of keys and then a tile of values. A tile is
// 64 tokens by the head size, padded with zeros to whole slabs. Each token of a tile has a checksum.
#pragma once
#include "operand.cuh"
#include "step.cuh"

constexpr int GROUP = QUERY_HEADS / KV_HEADS;
constexpr int HEAD_SLABS = (HEAD_SIZE + 63) / 64;
constexpr int TILE_CHUNKS = HEAD_SLABS * PAGE_TOKENS * 8;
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
    int unused;

    // The gates for a pair of a row's results, from an even column.
    INLINE float2 gates(int row, int column) const {
        if (!GATED) return {};
        return __ldcg(reinterpret_cast<const float2*>(qkv + u64(row) * qkv_pitch +
                                                      (QUERY_HEADS + 2 * KV_HEADS) * HEAD_SIZE + column));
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
        return cache + tile_index(page, kv_head, kind) * TILE_CHUNKS;
    }
    INLINE u32* tile_sums(u32 page, int kv_head, int kind) const {
        return cache_sums + tile_index(page, kv_head, kind) * PAGE_TOKENS;
    }
    INLINE float* partial(int row, int head, int split) const {
        return partials + ((row * QUERY_HEADS + head) * SPLITS + split) * (HEAD_SIZE + 2);
    }
};

// The index of a row's chunk in a tile of ROWS rows.
template <int ROWS>
INLINE int tile_chunk(u32 row, u32 chunk) {
    return chunk / 8 * ROWS * 8 + slab_chunk(row, chunk % 8);
}

// The same for a row and chunk that are a lane's own offsets from a multiple of 8 and of 2, written so that
// the compiler keeps few addresses in registers.
template <int ROWS>
INLINE int fragment_chunk(int first_row, int first_chunk, u32 row, u32 chunk) {
    return slab_chunk(row, first_chunk % 8 + chunk) + (first_chunk / 8 * ROWS + first_row) * 8;
}

// One head across a warp: each lane has one pair from each slab.
struct Head {
    u32 pairs[HEAD_SLABS];

    // Reads head `index` of a row's queries, keys and values, and norms and turns it if it is not a value.
    INLINE Head(const Attention& job, int row, int index) {
        const float2* from =
            reinterpret_cast<const float2*>(job.qkv + u64(row) * job.qkv_pitch + index * HEAD_SIZE);
        bool query = index < QUERY_HEADS, value = index >= QUERY_HEADS + KV_HEADS;
        const float2* norm = reinterpret_cast<const float2*>(value   ? nullptr
                                                             : query ? job.query_norm
                                                                     : job.key_norm);
        auto weighted = [&](int pair) {
            float2 x = from[pair], weight = norm ? norm[pair] : float2{1, 1};
            return float2{x.x * weight.x, x.y * weight.y};
        };
        constexpr int HALF = ROPE_PAIRS / 2;
        float2 values[HEAD_SLABS] = {};
        float squares = 0;
        UNROLL for (int slab = 0, pair = lane(); slab < HEAD_SLABS; slab++, pair += 32) {
            if (pair >= HEAD_SIZE / 2) break;
            squares = fmaf(from[pair].x, from[pair].x, fmaf(from[pair].y, from[pair].y, squares));
            float2 own = values[slab] = weighted(pair);
            if (!value && pair < 2 * HALF) {
                float2 other = weighted(pair < HALF ? pair + HALF : pair - HALF);
                float4 turn = reinterpret_cast<const float4*>(job.turns + row * ROPE_PAIRS)[pair % HALF];
                float sign = pair < HALF ? -1 : 1;
                values[slab] = {fmaf(own.x, turn.x, sign * other.x * turn.y),
                                fmaf(own.y, turn.z, sign * other.y * turn.w)};
            }
        }
        float epsilon = query ? job.query_epsilon : job.key_epsilon;
        float scale = norm ? rsqrtf(fmaf(across_lanes(squares, Add()), 1.0f / HEAD_SIZE, epsilon)) : 1;
        UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) {
            pairs[slab] = pack(values[slab].x * scale, values[slab].y * scale);
        }
    }

    template <int ROWS>
    INLINE void write(uint4* tile, int row) const {
        UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) {
            reinterpret_cast<u32*>(tile + tile_chunk<ROWS>(row, slab * 8 + lane() / 4))[lane() % 4] =
                pairs[slab];
        }
    }

    INLINE void cache(const Attention& job, u32 page, int kv_head, int kind, int token) const {
        write<PAGE_TOKENS>(job.tile(page, kv_head, kind), token);
        u32 sum = 0;
        UNROLL for (u32 pair : pairs) sum += pair;
        sum = across_lanes(sum, Add());
        if (lane() == 0) job.tile_sums(page, kv_head, kind)[token] = sum;
    }
};

// Starts to copy a tile's first `tokens` tokens. The rest become zeros, whatever an earlier owner left there.
template <int THREADS>
INLINE void fetch_tile(uint4* to, const uint4* from, int tokens) {
    from = opaque(from + threadIdx.x);
    UNROLL for (int first = 0; first < TILE_CHUNKS; first += THREADS) {
        int chunk = first + threadIdx.x;
        copy_async(to + chunk, from + first, chunk / 8 % PAGE_TOKENS < tokens);
    }
}

// What this thread fetched of a tile, less its share of the checksums.
template <int THREADS>
INLINE u32 tile_balance(const uint4* tile, u32 expected) {
    UNROLL for (int first = 0; first < TILE_CHUNKS; first += THREADS) {
        expected -= word_sum(tile[first + threadIdx.x]);
    }
    return -expected;
}

// A warp's 16 queries on their way over the keys. Lane 4g + t has queries g and g + 8.
struct Flash {
    static constexpr float SCALE = SCORE_SCALE;  // in powers of 2
    float values[HEAD_SLABS * 32] = {};
    float most[2] = {-1e30f, -1e30f};  // scaled
    float total[2] = {};               // this lane's share

    // The scores of `COUNT` keys from `first_key` in a tile, for the queries from `first_query`.
    template <int COUNT, int QUERY_ROWS>
    static INLINE void score(const uint4* queries, int first_query, const uint4* keys, int first_key,
                             float (&scores)[COUNT / 2]) {
        UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk += 2) {
            uint4 query = load_fragments(
                queries + fragment_chunk<QUERY_ROWS>(first_query, chunk, lane() % 16, lane() / 16));
            UNROLL for (int key = 0; key < COUNT; key += 16) {
                uint4 pair = load_fragments(keys + fragment_chunk<PAGE_TOKENS>(first_key + key, chunk,
                                                                               lane() / 16 * 8 + lane() % 8,
                                                                               lane() / 8 % 2));
                mma(scores + key / 2, query, pair.x, pair.y);
                mma(scores + key / 2 + 4, query, pair.z, pair.w);
            }
        }
    }

    // Turns scores into weights. Each query sees only its first `visible` keys.
    template <int COUNT>
    INLINE void weigh(float (&scores)[COUNT / 2], int2 visible, uint4 (&weights)[COUNT / 16]) {
        if (min(visible.x, visible.y) < COUNT) {
            UNROLL for (int i = 0; i < COUNT / 2; i++) {
                if (int(i / 4 * 8 + lane() % 4 * 2 + i % 2) >= (i / 2 % 2 ? visible.y : visible.x))
                    scores[i] = -INFINITY;
            }
        }
        float shrink[2];
        UNROLL for (int query = 0; query < 2; query++) {
            float largest = -INFINITY, sum = 0;
            UNROLL for (int i = 2 * query; i < COUNT / 2; i += 4) {
                largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
            }
            largest = fmaxf(most[query], __fmul_rn(across_lanes(largest, Max(), 4), SCALE));
            shrink[query] = fast_exp2(most[query] - largest);
            most[query] = largest;
            UNROLL for (int i = 2 * query; i < COUNT / 2; i += 4) {
                sum += scores[i] = fast_exp2(fmaf(scores[i], SCALE, -largest));
                sum += scores[i + 1] = fast_exp2(fmaf(scores[i + 1], SCALE, -largest));
            }
            total[query] = fmaf(total[query], shrink[query], sum);
        }
        if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) {
            UNROLL for (int i = 0; i < HEAD_SIZE / 2; i++) values[i] *= shrink[i / 2 % 2];
        }
        UNROLL for (int i = 0; i < COUNT / 16; i++) {
            weights[i] =
                each_word([&](int j) { return pack(scores[8 * i + 2 * j], scores[8 * i + 2 * j + 1]); });
        }
    }

    template <int COUNT>
    INLINE void gather(const uint4 (&weights)[COUNT / 16], const uint4* tile, int first_key) {
        UNROLL for (int key = 0; key < COUNT; key += 16) {
            UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk += 2) {
                uint4 pair = load_fragments<true>(
                    tile + fragment_chunk<PAGE_TOKENS>(first_key + key, chunk, lane() % 16, lane() / 16));
                mma(values + chunk * 4, weights[key / 16], pair.x, pair.y);
                mma(values + chunk * 4 + 4, weights[key / 16], pair.z, pair.w);
            }
        }
    }
};

// One pair of a head's values over several runs of keys.
struct Merged {
    float2 values = {0, 0};
    float most = -1e30f, total = 0;

    // `weight` holds the run's maximum and its total.
    INLINE void add(float2 more, float2 weight) {
        float largest = fmaxf(most, weight.x), old = fast_exp2(most - largest),
              added = fast_exp2(weight.x - largest);
        values = {fmaf(values.x, old, more.x * added), fmaf(values.y, old, more.y * added)};
        total = fmaf(total, old, weight.y * added);
        most = largest;
    }
};
