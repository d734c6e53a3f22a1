// What the fast attention kernels share: a head's way into the cache, a tile's way out, and flash attention's
// step.
#pragma once
#include "cache.cuh"

// A split's part in one head's result.
INLINE float* partial_of(const Attention& job, int row, int head, int split) {
    return job.partials + ((row * QUERY_HEADS + head) * SPLITS + split) * (HEAD_SIZE + 2);
}

// `tile_chunk` for a row and chunk that are a lane's own offsets from a multiple of 8 and of 2, written so
// that the compiler keeps few addresses in registers.
template <int ROWS>
INLINE int fragment_chunk(int first_row, int first_chunk, u32 row, u32 chunk) {
    return slab_chunk(row, first_chunk % 8 + chunk) + (first_chunk / 8 * ROWS + first_row) * 8;
}

// One head across a warp: each lane has one pair from each slab.
struct Head {
    float2 values[HEAD_SLABS] = {};
    u32 pairs[HEAD_SLABS];

    // Reads head `index` of a row's queries, keys and values, and norms and turns it if it is not a value.
    INLINE Head(const Attention& job, int row, int index) {
        const float2* from = reinterpret_cast<const float2*>(job.head(row, index));
        bool query = index < QUERY_HEADS, value = index >= QUERY_HEADS + KV_HEADS;
        const float2* norm = reinterpret_cast<const float2*>(value   ? nullptr
                                                             : query ? job.query_norm
                                                                     : job.key_norm);
        auto weighted = [&](int pair) {
            float2 x = from[pair], weight = norm ? norm[pair] : float2{1, 1};
            return float2{x.x * weight.x, x.y * weight.y};
        };
        constexpr int HALF = ROPE_PAIRS / 2;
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
            values[slab] = {values[slab].x * scale, values[slab].y * scale};
            pairs[slab] = pack(values[slab].x, values[slab].y);
        }
    }

    template <int ROWS>
    INLINE void write(uint4* tile, int row) const {
        UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) {
            reinterpret_cast<u32*>(tile + tile_chunk<ROWS>(row, slab * 8 + lane() / 4))[lane() % 4] =
                pairs[slab];
        }
    }

    // Stores the head, if `really`, and makes `pairs` what `unpack_tile` would make of that.
    INLINE void cache(const Attention& job, u32 page, int kv_head, int kind, int token, bool really = true) {
        const float scale = store_token(job, page, kv_head, kind, token, values, really);
        UNROLL for (int slab = 0; Q8 && slab < HEAD_SLABS; slab++) {
            pairs[slab] = pair_multiply(pack(values[slab].x, values[slab].y), pack(scale, scale));
        }
    }
};

// Where a stored chunk of Q8 goes in an f16 tile. It becomes this chunk, and the one whose index differs in
// bit 0.
INLINE int unpacked_chunk(int chunk) {
    return tile_chunk<PAGE_TOKENS>(chunk / 4 % PAGE_TOKENS, chunk / (4 * PAGE_TOKENS) * 8 + chunk % 4 * 2);
}

// Starts to copy a tile's first `tokens` tokens. The rest become zeros, whatever an earlier owner left there.
template <int THREADS>
INLINE void fetch_tile(uint4* to, uint4* tile, int tokens) {
    const uint4* from = opaque(tile + threadIdx.x);
    UNROLL for (int first = 0; first < STORED_CHUNKS; first += THREADS) {
        const int chunk = first + threadIdx.x, token = chunk / (Q8 ? 4 : 8) % PAGE_TOKENS;
        copy_async(to + (Q8 ? unpacked_chunk(chunk) : chunk), from + first, token < tokens);
        if (!Q8) continue;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                         shared_address(to + (unpacked_chunk(chunk) ^ 1))),
                     "l"(scales_of(tile) + token), "r"(token < tokens ? 4 : 0)
                     : "memory");
    }
}

// Makes f16 of what this thread has fetched of a tile, and returns the sum of that as it was stored.
template <int THREADS>
INLINE u32 unpack_tile(uint4* tile) {
    u32 sum = 0;
    UNROLL for (int first = 0; first < STORED_CHUNKS; first += THREADS) {
        const int chunk = first + threadIdx.x, at = Q8 ? unpacked_chunk(chunk) : chunk;
        const uint4 stored = tile[at];
        sum += word_sum(stored);
        if (!Q8) continue;
        const u32 bits = tile[at ^ 1].x, scale = pack(__uint_as_float(bits), __uint_as_float(bits));
        if (chunk < 4 * PAGE_TOKENS && chunk % 4 == 0) sum += bits;
        UNROLL for (int half = 0; half < 2; half++) {
            tile[at ^ half] = each_word([&](int i) {
                // 0x6400 is 1024 in f16, where the last bit is worth one. Bytes are stored 128 too high.
                u32 pair = __byte_perm(word(stored, 2 * half + i / 2), 0x64, i % 2 ? 0x4342 : 0x4140);
                return pair_multiply(pair_subtract(pair, 0x64806480), scale);
            });
        }
    }
    return sum;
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
