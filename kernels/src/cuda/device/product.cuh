// What the decode and prefill matrix kernels share: their arguments, a warp's handling of one tile, and
// what becomes of the sums. Lane 4g + t works on rows 2g and 2g + 1 of its warp's strip.
#pragma once
#include "lookup_formats.cuh"
#include "ring.cuh"

// Consecutive strips in one format.
struct Segment {
    const uint4* tiles;
    const u32* sums;  // the checksum of each strip
    int strips;       // for prefill with experts, of each
    int first_output;
    int first_share, shares;  // its blocks of the grid for decode; its groups of strips for prefill
};

// The rows of a gated matrix are in the order of their places in a prefill operand.
enum Ending {
    STORE,       // buffer = sum + bias
    ACCUMULATE,  // buffer += sum
    SWIGLU,      // rows alternate between gate and up: operand = silu(gate) * up
    SILU,        // operand = silu(sum), for a gate whose format differs from up's
    MULTIPLY,    // operand *= sum
};

struct Product {
    Segment segments[4];
    const int* rows;  // how many rows there are, or how many `groups`
    u32* ledger;
    Normed normed;  // for a kernel that norms its own input
    Operand input;
    Operand gated;
    float* buffer;
    const float* bias;
    int buffer_pitch;

    // Prefill. The rows are cut evenly, unless they are entries in `groups` for experts.
    int group_rows;
    const Group* groups;

    // Decode.
    u32* batons;  // for each processor, the launch that is fetching weights there
    u32 launch;   // counted from 2 within a step
    int logits_pitch;
    const float* logits;
    int first_choice, first_expert, expert_strips, unused;
};

// Names a format without making a span of it.
template <typename Format>
struct Kind {
    using Type = Format;
};

template <typename Format>
constexpr int TILE_CHUNKS = Format::BYTES * STRIP_ROWS / 16;

// Calls `visit` with the format and the segment that a share belongs to.
template <typename Visit>
INLINE void with_segment(const Product& product, int share, Visit visit) {
#if SEGMENTS > 3
    if (share >= product.segments[3].first_share) return visit(Kind<FORMAT_3>(), product.segments[3]);
#endif
#if SEGMENTS > 2
    if (share >= product.segments[2].first_share) return visit(Kind<FORMAT_2>(), product.segments[2]);
#endif
#if SEGMENTS > 1
    if (share >= product.segments[1].first_share) return visit(Kind<FORMAT_1>(), product.segments[1]);
#endif
    visit(Kind<FORMAT_0>(), product.segments[0]);
}

template <typename Format>
INLINE u32 tile_sum(const uint4* tile) {
    u32 sum = 0;
    if (CHECKED) each_own_chunk<TILE_CHUNKS<Format>>([&](int at) { sum += word_sum((tile + lane())[at]); });
    return sum;
}

// This lane's two spans of a tile.
template <typename Format>
struct Spans {
    Format even, odd;

    INLINE Spans(const uint4* tile)
        : even(Span{tile, lane() / 4 * 2, lane() % 4}), odd(Span{tile, lane() / 4 * 2 + 1, lane() % 4}) {}

    // The left operands of the four matrix instructions that cover one piece of every lane's span.
    INLINE void decode(int piece, uint4 (&fragments)[4]) const {
        Piece upper, lower;
        even.decode(piece, upper);
        odd.decode(piece, lower);
        UNROLL for (int i = 0; i < 4; i++) {
            fragments[i] = {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]};
        }
    }
};

// The two sums of one lane for one row. `output` is the even one's index among the matrix's rows.
template <bool PREFILL>
struct Outputs {
    const Product& product;
    int output;

    INLINE float2* in_buffer(int row) const {
        return reinterpret_cast<float2*>(product.buffer + u64(row) * product.buffer_pitch + output);
    }

    INLINE f16* in_operand(int row, int place) const {
        return product.gated.at<PREFILL>(row, PREFILL ? place : place_of<false>(column_at<true>(place)));
    }

    // What the sums will be combined with. It is apart from `write`, so that it can be fetched early.
    INLINE float2 prior(int row) const {
        if (ENDING == ACCUMULATE) return *in_buffer(row);
        if (ENDING == MULTIPLY) return unpack(*reinterpret_cast<u32*>(in_operand(row, output)));
        if (ENDING == STORE && product.bias) return *reinterpret_cast<const float2*>(product.bias + output);
        return {0, 0};
    }

    INLINE void write(int row, float2 sums, float2 prior) const {
        if (ENDING == STORE || ENDING == ACCUMULATE) {
            *in_buffer(row) = {sums.x + prior.x, sums.y + prior.y};
        } else if (ENDING == SWIGLU) {
            *in_operand(row, output / 2) = pack(silu(sums.x) * sums.y, 0);
        } else {
            *reinterpret_cast<u32*>(in_operand(row, output)) =
                ENDING == SILU ? pack(silu(sums.x), silu(sums.y)) : pack(sums.x * prior.x, sums.y * prior.y);
        }
    }
};
