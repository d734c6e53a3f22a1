// Activations as the matrix kernels read them: f16, padded with zeros to whole tiles, and with each tile's
// columns in the order in which lanes hold the weights (see `formats.cuh`).
//
// For decode, a row is contiguous, and a lane finds four of its pairs in each 16 bytes. For prefill, each 64
// places of all rows form one slab, in which each 16 bytes hold one pair for each of four lanes.
#pragma once
#include "ptx.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int TILE_COLUMNS = 256;

struct Operand {
    f16* values;
    int pitch;  // places in a row for decode; rows in a slab for prefill
    int unused;

    template <bool PREFILL>
    INLINE f16* at(u32 row, u32 place) const {
        if (!PREFILL) return values + row * pitch + place;
        return values + u64(place / 64) * pitch * 64 + slab_chunk(row, place / 8 % 8) * 8 + place % 8;
    }
};

// Consecutive rows of a prefill operand, from a multiple of 8, and the expert that they are for.
struct Group {
    int expert, first, end;
};

template <bool PREFILL>
INLINE int place_of(u32 column) {
    int quarter = column / 64 % 4, pair = column % 64 / 2;
    int within = PREFILL ? pair * 8 + quarter * 2 : pair / 4 * 32 + quarter * 8 + pair % 4 * 2;
    return (column & ~255) + within + column % 2;
}

template <bool PREFILL>
INLINE int column_at(u32 place) {
    int quarter = PREFILL ? place / 2 % 4 : place / 8 % 4;
    int pair = PREFILL ? place / 8 % 32 : place / 32 % 8 * 4 + place / 2 % 4;
    return (place & ~255) + quarter * 64 + pair * 2 + place % 2;
}

// Rows of f32, padded with zeros to whole tiles, and the RMS norm to apply to them.
struct Normed {
    const float* values;
    const float* weight;
    const int* gather;  // which row each row comes from, if not null
    u32* alarm;         // set, if not null, when a row is not finite
    float epsilon;
    int columns;
};

// Norms one row with a block of TEAM warps, each of which takes every TEAM-th tile, and gives `store` the
// 8 values from each place. The bits do not depend on TEAM. It waits for the kernel ahead.
template <bool PREFILL, int ROW_TILES, int TEAM, typename Store>
INLINE void normalize_row(const Normed& normed, int row, float* tile_squares, Store store) {
    constexpr int OWN = (ROW_TILES + TEAM - 1) / TEAM;
    float2 weights[OWN][4], values[OWN][4];
    auto each_tile = [first = warp()](auto visit) {
        UNROLL for (int own = 0; own < OWN; own++) {
            if (first + own * TEAM < ROW_TILES) visit(own, first + own * TEAM);
        }
    };
    auto load = [&](const float* from, float2(&to)[OWN][4]) {
        each_tile([&](int own, int tile) {
            UNROLL for (int i = 0; i < 4; i++) {
                to[own][i] = *reinterpret_cast<const float2*>(from + tile * TILE_COLUMNS +
                                                              column_at<PREFILL>(lane() * 8 + 2 * i));
            }
        });
    };
    load(normed.weight, weights);
    const float* source =
        normed.values + u64(normed.gather ? normed.gather[row] : row) * ROW_TILES * TILE_COLUMNS;
    await_inputs();
    load(source, values);
    each_tile([&](int own, int tile) {
        float squares = 0;
        UNROLL for (float2 x : values[own]) squares = fmaf(x.x, x.x, fmaf(x.y, x.y, squares));
        squares = across_lanes(squares, Add());
        if (lane() == 0) tile_squares[tile] = squares;
    });
    team_barrier<TEAM>();
    float squares = 0;
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) squares += tile_squares[tile];
    if (!(squares < INFINITY) && normed.alarm) *normed.alarm = 1;
    // Squares that overflowed must not turn into a scale of zero and a plausible result.
    float scale = fmaf(squares, 0, rsqrtf(__fdividef(squares, normed.columns) + normed.epsilon));
    each_tile([&](int own, int tile) {
        store(tile * TILE_COLUMNS + lane() * 8, each_word([&](int i) {
                  return pack(values[own][i].x * scale * weights[own][i].x,
                              values[own][i].y * scale * weights[own][i].y);
              }));
    });
}
