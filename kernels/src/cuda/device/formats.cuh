// One routine for each weight format, which every matrix kernel shares.
//
// A matrix is kept as strips of 16 rows, and a strip as tiles of 256 columns. A tile holds the stored bytes
// unchanged, sorted into one plane for each field of the format's blocks (see `packing.rs`). Four lanes
// share a row, each with a span of 64 columns, so a lane needs few of the row's scales. A format is made
// from a span, which reads those scales, and `decode` gives one piece of it: 16 values, as 8 pairs of f16.
#pragma once
#include "ptx.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int TILE_COLUMNS = 256;

struct Span {
    const uint4* tile;
    u32 row, quarter;

    // Reads from the field that starts BEFORE bytes into each 256 values and takes BYTES of them.
    template <typename T, int BEFORE, int BYTES>
    INLINE T read(u32 index) const {
        u32 at = index * sizeof(T), place = row * BYTES + at;
        if constexpr (BYTES % 64 == 0) {
            constexpr u32 QUARTER = BYTES / 4;
            place = (row % 2 * (QUARTER / 16) + at % QUARTER / 16) * 512 + (row / 2 * 4 + at / QUARTER) * 16 + at % 16;
        }
        return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(tile) + BEFORE * STRIP_ROWS + place);
    }
};

typedef u32 Piece[8];

// Under the byte 0x64, a byte is the f16 value 1024 + byte. Under 0x54, it is 64 + byte / 16.
constexpr u32 WHOLE = 0x64006400, SIXTEENTHS = 0x54005400;

// (code - zero) * scale + offset for the 16 bytes of `codes`, where `base` is WHOLE or SIXTEENTHS.
template <int ZERO, bool OFFSET = false>
INLINE void scale_codes(uint4 codes, u32 base, u32 scale, Piece& out, u32 offset = 0) {
    u32 zero = base + (base == WHOLE ? ZERO : ZERO * 16) * 0x10001;
    UNROLL for (int i = 0; i < 8; i++) {
        u32 pair = pair_subtract(__byte_perm(word(codes, i / 2), base, i % 2 ? 0x5352 : 0x5150), zero);
        out[i] = OFFSET ? pair_multiply_add(pair, scale, offset) : pair_multiply(pair, scale);
    }
}

template <typename Change>
INLINE uint4 each_word(Change change) {
    return {change(0), change(1), change(2), change(3)};
}

// Bits `shift` to `shift + BITS` of each byte, moved to start at bit `TO`.
template <int BITS, int TO = 0>
INLINE u32 byte_field(u32 bytes, int shift) {
    return __funnelshift_r(bytes, bytes, shift - TO) & (((1 << BITS) - 1) << TO) * 0x01010101u;
}

// Four bits, one to a byte, at bit 4.
INLINE u32 spread_bits(u32 bits) { return (bits & 15) * 0x02040810 & 0x10101010; }

INLINE void scale_signed(uint4 codes, u32 scale, Piece& out) {
    scale_codes<128>(each_word([&](int i) { return word(codes, i) ^ 0x80808080; }), WHOLE, scale, out);
}

// The low or high halves of 16 bytes, each scaled where it stands.
template <int ZERO, bool OFFSET = false>
INLINE void scale_nibbles(uint4 bytes, bool high, u32 scale, Piece& out, u32 offset = 0) {
    u32 mask = high ? 0xf0f0f0f0 : 0x0f0f0f0f;
    scale_codes<ZERO, OFFSET>(each_word([&](int i) { return word(bytes, i) & mask; }), high ? SIXTEENTHS : WHOLE, scale, out, offset);
}

// F32 and BF16 weights are rounded to this when they are loaded.
struct F16 : Span {
    static constexpr int BYTES = 512;
    INLINE F16(Span span) : Span(span) {}
    INLINE void decode(int piece, Piece& out) const {
        UNROLL for (int i = 0; i < 8; i++) out[i] = word(read<uint4, 0, 512>(quarter * 8 + piece * 2 + i / 4), i % 4);
    }
};

// A format with an f16 scale before each 32 values.
struct SmallBlocks : Span {
    u32 scales;
    INLINE SmallBlocks(Span span) : Span(span), scales(read<u32, 0, 16>(quarter)) {}
    INLINE u32 scale(int piece) const { return piece / 2 ? both_high(scales) : both_low(scales); }
};

struct Q4_0 : SmallBlocks {
    static constexpr int BYTES = 144;
    using SmallBlocks::SmallBlocks;
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles<8>(read<uint4, 16, 128>(quarter * 2 + piece / 2), piece % 2, scale(piece), out);
    }
};

struct Q5_0 : SmallBlocks {
    static constexpr int BYTES = 176;
    using SmallBlocks::SmallBlocks;
    INLINE void decode(int piece, Piece& out) const {
        u32 block = quarter * 2 + piece / 2, high = read<u32, 16, 32>(block) >> piece % 2 * 16;
        uint4 low = read<uint4, 48, 128>(block);
        auto code = [&](int i) { return byte_field<4>(word(low, i), piece % 2 * 4) | spread_bits(high >> 4 * i); };
        scale_codes<16>(each_word(code), WHOLE, scale(piece), out);
    }
};

struct Q8_0 : SmallBlocks {
    static constexpr int BYTES = 272;
    using SmallBlocks::SmallBlocks;
    INLINE void decode(int piece, Piece& out) const {
        scale_signed(read<uint4, 16, 256>(quarter * 4 + piece), scale(piece), out);
    }
};

// Q4_K and Q5_K: two halves, then a 6-bit scale and a 6-bit minimum for each 32 values.
struct WithMinimums : Span {
    u32 first, second;  // for each half of the span: the scale, and then the offset

    INLINE WithMinimums(Span span) : Span(span) {
        uint4 head = read<uint4, 0, 16>(0);
        // The span's two scales and then its two minimums. The later four of each are split over two bytes.
        u32 pick = quarter % 2 ? 0x7632 : 0x5410;
        u32 early = __byte_perm(head.y, head.z, pick);
        u32 late = byte_field<4>(__byte_perm(head.w, head.w >> 4, pick), 0) | byte_field<2, 4>(early, 6);
        u32 four = quarter < 2 ? byte_field<6>(early, 0) : late, units = head.x ^ 0x80000000;
        first = pair_multiply(pair_subtract(__byte_perm(four, WHOLE, 0x5250), WHOLE), units);
        second = pair_multiply(pair_subtract(__byte_perm(four, WHOLE, 0x5351), WHOLE), units);
    }

    INLINE u32 scale(int piece) const { return both_low(piece / 2 ? second : first); }
    INLINE u32 offset(int piece) const { return both_high(piece / 2 ? second : first); }
};

struct Q4_K : WithMinimums {
    static constexpr int BYTES = 144;
    using WithMinimums::WithMinimums;
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles<0, true>(read<uint4, 16, 128>(quarter * 2 + piece % 2), piece / 2, scale(piece), out, offset(piece));
    }
};

struct Q5_K : WithMinimums {
    static constexpr int BYTES = 176;
    using WithMinimums::WithMinimums;
    INLINE void decode(int piece, Piece& out) const {
        uint4 high = read<uint4, 16, 32>(piece % 2), low = read<uint4, 48, 128>(quarter * 2 + piece % 2);
        auto code = [&](int i) {
            return byte_field<4>(word(low, i), piece / 2 * 4) | byte_field<1, 4>(word(high, i), quarter * 2 + piece / 2);
        };
        scale_codes<0, true>(each_word(code), WHOLE, scale(piece), out, offset(piece));
    }
};

// A format with a scale for each piece.
struct PieceScales : Span {
    u32 scales[2];

    // From four bytes, less ZERO, times the f16 in the low half of `unit`.
    template <int ZERO>
    INLINE void set_scales(u32 bytes, u32 unit) {
        UNROLL for (int i = 0; i < 2; i++) {
            scales[i] = pair_multiply(pair_subtract(__byte_perm(bytes, WHOLE, i ? 0x5352 : 0x5150), WHOLE + ZERO * 0x10001), both_low(unit));
        }
    }

    INLINE u32 scale(int piece) const {
        u32 pair = piece / 2 ? scales[1] : scales[0];
        return piece % 2 ? both_high(pair) : both_low(pair);
    }
};

struct Q6_K : PieceScales {
    static constexpr int BYTES = 210;
    INLINE Q6_K(Span span) : PieceScales{span} {
        set_scales<128>(read<u32, 192, 16>(quarter) ^ 0x80808080, read<f16, 208, 2>(0));
    }
    INLINE void decode(int piece, Piece& out) const {
        u32 half = quarter / 2, shift = quarter % 2 * 4;
        uint4 low = read<uint4, 0, 128>(half * 4 + piece), high = read<uint4, 128, 64>(half * 2 + piece % 2);
        auto code = [&](int i) { return byte_field<4>(word(low, i), shift) | byte_field<2, 4>(word(high, i), shift + piece / 2 * 2); };
        scale_codes<32>(each_word(code), WHOLE, scale(piece), out);
    }
};

// Names a format without making a span of it.
template <typename Format>
struct Kind {
    using Type = Format;
};
