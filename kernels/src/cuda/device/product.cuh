// What the matrix kernels share: their arguments, and what becomes of the sums.
#pragma once
#include "lookup_formats.cuh"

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
};

// Names a format without making a span of it.
template <typename Format>
struct Kind {
    using Type = Format;
};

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

// Calls `visit` with every n-th job, which is STRIPS strips by one group of rows. Blocks that run together
// share weights, or an expert's rows.
template <int STRIPS, typename Visit>
INLINE void each_job(const Product& product, Visit visit) {
    const Segment& last = product.segments[SEGMENTS - 1];
    const int shares = last.first_share + last.shares, rows = *product.rows;
    const int groups = product.groups ? rows : (rows + product.group_rows - 1) / product.group_rows;
    for (int index = blockIdx.x; index < shares * groups; index += gridDim.x) {
        int share = product.groups ? index % shares : index / groups,
            first = index % groups * product.group_rows;
        Group group = product.groups ? product.groups[index / shares]
                                     : Group{0, first, min(rows, first + product.group_rows)};
        with_segment(product, share, [&](auto kind, const Segment& segment) {
            visit(kind, segment, group, (share - segment.first_share) * STRIPS);
        });
    }
}

// The two sums of one lane for one row. `output` is the even one's index among the matrix's rows.
template <bool PREFILL>
struct Outputs {
    // A gated matrix has RAGGED outputs for each expert, unless those are whole tiles. The tail that is left
    // over is in plain order, so that it needs no rows of zeros.
    static constexpr int WHOLE = RAGGED / TILE_COLUMNS * TILE_COLUMNS, TAIL = RAGGED - WHOLE;
    const Product& product;
    int output;

    INLINE float2* in_buffer(int row) const {
        return reinterpret_cast<float2*>(product.buffer + u64(row) * product.buffer_pitch + output);
    }

    INLINE int column(int index) const {
        if (!TAIL) return column_at<true>(index);
        int expert = index / max(RAGGED, 1), own = index - expert * RAGGED;
        return expert * (WHOLE + TILE_COLUMNS) + (own < WHOLE ? column_at<true>(own) : own);
    }

    template <typename T>
    INLINE T* in_operand(int row, int index) const {
        return reinterpret_cast<T*>(
            product.gated.at<PREFILL>(row, PREFILL && !TAIL ? index : place_of<PREFILL>(column(index))));
    }

    // Experts of other widths share the operand, so the rest of the tail's tile is cleared each time.
    template <typename T>
    INLINE void store_gated(int row, int index, T value) const {
        *in_operand<T>(row, index) = value;
        bool last = TAIL && column(index) % (WHOLE + TILE_COLUMNS) >= WHOLE;
        ROLLED for (int at = column(index) + TAIL; last && at <= (column(index) | 255); at += TAIL) {
            *reinterpret_cast<T*>(product.gated.at<PREFILL>(row, place_of<PREFILL>(at))) = 0;
        }
    }

    // What the sums will be combined with. It is apart from `write`, so that it can be fetched early.
    INLINE float2 prior(int row) const {
        if (ENDING == ACCUMULATE) return *in_buffer(row);
        if (ENDING == MULTIPLY) return unpack(*in_operand<u32>(row, output));
        if (ENDING == STORE && product.bias) return *reinterpret_cast<const float2*>(product.bias + output);
        return {0, 0};
    }

    // An expert's routing weight goes on its up projection.
    INLINE void write(int row, float2 sums, float2 prior, float weight = 1) const {
        if (ENDING == STORE || ENDING == ACCUMULATE) {
            *in_buffer(row) = {sums.x + prior.x, sums.y + prior.y};
        } else if (ENDING == SWIGLU) {
            store_gated<f16>(row, output / 2, pack(silu(sums.x) * (sums.y * weight), 0));
        } else if (ENDING == SILU) {
            store_gated(row, output, pack(silu(sums.x), silu(sums.y)));
        } else {
            *in_operand<u32>(row, output) = pack(sums.x * weight * prior.x, sums.y * weight * prior.y);
        }
    }
};
