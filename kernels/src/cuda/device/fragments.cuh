// A warp's handling of one tile in shared memory, for tensor cores. Lane 4g + t works on rows 2g and 2g + 1.
#pragma once
#include "formats.cuh"

// This lane's part of the tile's checksum.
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

    INLINE Spans(const uint4* tile, const u32* book = Format::stored_book())
        : even(open_span<Format>(tile, lane() / 4 * 2, lane() % 4, book)),
          odd(open_span<Format>(tile, lane() / 4 * 2 + 1, lane() % 4, book)) {}

    // The left operands of the four matrix instructions that cover one piece of every lane's span.
    INLINE void decode(int piece, uint4 (&fragments)[4]) const {
        Piece upper, lower;
        even.decode(piece, upper);
        odd.decode(piece, lower);
        UNROLL for (int i = 0; i < 4; i++) {
            fragments[i] = {upper[2 * i].bits, lower[2 * i].bits, upper[2 * i + 1].bits,
                            lower[2 * i + 1].bits};
        }
    }
};
