// What the kernels for one generated row and for several share. They give a row the same bits: tensor cores
// treat rows alike and apart, part p of a strip's sum is every WARPS-th tile from p on, and the parts are
// added in order.
#pragma once
#include "chosen.cuh"
#include "fragments.cuh"

constexpr int THREADS = WARPS * 32;

// A block's strips: every n-th of one segment.
template <typename Format>
struct Share {
    const Segment& segment;
    int first, step, count;

    INLINE Share(const Segment& segment, int first, int step, int strips)
        : segment(segment), first(first), step(step), count((strips - first + step - 1) / step) {}

    INLINE int strip(int index) const { return first + index * step; }

    // For one of THREADS threads, its part of what the strips should sum to if each has so many tiles.
    template <int THREADS>
    INLINE u32 expected(const int* experts, u32 tiles) const {
        u32 sum = 0, parts = tiles / STORED_TILES;
        for (u32 index = threadIdx.x % THREADS; CHECKED && index < count * parts; index += THREADS) {
            sum += segment.sums[stored_strip(experts, strip(index / parts), index % parts * STORED_TILES)];
        }
        return sum;
    }
};

// For the multiplying warps, before a barrier.
template <typename Format>
INLINE void stage_book(u32* book) {
    if constexpr (Format::BOOK_WORDS > 0) {
        for (int at = threadIdx.x; at < Format::BOOK_WORDS; at += THREADS)
            book[at] = Format::stored_book()[at];
    }
}

// `input` gives this lane's values of a group of 8 rows, for each eighth of the tile. Returns its part of the
// tile's checksum.
template <typename Format, int GROUPS, typename Input>
INLINE u32 multiply_tile(const uint4* weights, const u32* book, float (&sums)[GROUPS][4], Input input) {
    Spans<Format> spans(weights, book);
    UNROLL for (int piece = 0; piece < 4; piece++) {
        uint4 fragments[4];
        spans.decode(piece, fragments);
        UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int group = 0; group < GROUPS; group++) {
                uint4 values = input(group, 2 * piece + i / 2);
                mma(sums[group], fragments[i], word(values, i % 2 * 2), word(values, i % 2 * 2 + 1));
            }
        }
    }
    return tile_sum<Format>(weights);
}
