// How a matrix lies in memory. `packing.rs` puts it there.
//
// It is kept as strips of 16 rows, and a strip as tiles of 256 columns. Four lanes share a row of a tile,
// each with a span of 64 columns, so a lane needs few of the row's scales. A tile is one, two or four slices,
// each as narrow as whole blocks and spans allow, and a slice has a plane for each field of the format's
// blocks.
//
// A strip ends with the last slice that it needs. Kernels read whole tiles all the same: the rest of such a
// tile is the start of the next strip, which meets the zeros at the end of an operand and counts in both
// checksums.
#pragma once
#include "operand.cuh"
#include "pair.cuh"

template <typename Format>
constexpr int TILE_CHUNKS = Format::BYTES * STRIP_ROWS / 16;

// Consecutive strips in one format.
struct Segment {
    const uint4* tiles;
    const u32* sums;  // the checksum of each strip
    int strips;       // for prefill with experts, of each
    u32 strip_chunks;
    float unit;  // what a format with a codebook decodes to is in multiples of this
    int first_output;
    int first_share, shares;  // its blocks of the grid for decode; its groups of strips for prefill

    template <typename Format>
    INLINE const uint4* tile(u32 strip, u32 tile) const {
        return tiles + u64(strip) * strip_chunks + tile * TILE_CHUNKS<Format>;
    }

    template <typename Format>
    INLINE float2 scaled(float2 values) const {
        return Format::BOOK_WORDS ? float2{values.x * unit, values.y * unit} : values;
    }
};

struct Span {
    // A format hides these two if they do not apply, and adds BYTES: what 256 values take.
    static constexpr int SLICES = 1, BOOK_WORDS = 0;
    static INLINE const u32* stored_book() { return nullptr; }

    const uint4* slice;
    const u32* book;
    u32 row, quarter;
    u32 slices, skew;

    // Reads from the field that starts BEFORE bytes into each 256 values and takes BYTES of them. Rows and
    // chunks are in such an order that a warp's reads fall in different banks.
    template <typename T, int BEFORE, int BYTES>
    INLINE T read(u32 index) const {
        u32 own = BYTES / slices, at = index * sizeof(T) - quarter * slices / 4 * own;
        u32 place = (row % 2 * 8 + row / 2) * own + at;
        if constexpr (BYTES % 64 == 0) {
            constexpr u32 QUARTER = BYTES / 4;
            u32 run = 32 / slices, chunk = (row / 2 * (4 / slices) + at / QUARTER + skew) % run;
            place = ((row % 2 * (QUARTER / 16) + at % QUARTER / 16) * run + chunk) * 16 + at % 16;
        }
        return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(slice + BEFORE / slices) + place);
    }
};

// `book` may be a nearer copy of the format's codebook.
template <typename Format>
INLINE Format open_span(const uint4* tile, u32 row, u32 quarter, const u32* book = Format::stored_book()) {
    constexpr u32 SLICES = Format::SLICES, SLICE_CHUNKS = TILE_CHUNKS<Format> / SLICES;
    u32 slice = quarter * SLICES / 4;
    return Span{tile + slice * SLICE_CHUNKS, book, row, quarter, SLICES, slice * (8 / SLICES - SLICE_CHUNKS)};
}
