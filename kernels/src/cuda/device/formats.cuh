// One routine for each weight format, which every matrix kernel shares.
//
// A matrix is kept as strips of 16 rows, and a strip as tiles of 256 columns. A tile holds the stored bytes
// unchanged, sorted into one plane for each field of the format's blocks (see `packing.rs`). Four lanes
// share a row, each with a span of 64 columns, so a lane needs few of the row's scales. `decode` gives one
// piece of a span: 16 values, as 8 pairs of f16.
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

// The low or high halves of 16 bytes, each scaled where it stands.
template <int ZERO, bool OFFSET = false>
INLINE void scale_nibbles(uint4 bytes, bool high, u32 scale, Piece& out, u32 offset = 0) {
    u32 mask = high ? 0xf0f0f0f0 : 0x0f0f0f0f;
    scale_codes<ZERO, OFFSET>(each_word([&](int i) { return word(bytes, i) & mask; }), high ? SIXTEENTHS : WHOLE, scale, out, offset);
}

// F32 and BF16 weights are rounded to this when they are loaded.
struct F16 {
    static constexpr int BYTES = 512;
    static INLINE void decode(Span span, int piece, Piece& out) {
        UNROLL for (int i = 0; i < 8; i++) {
            out[i] = word(span.read<uint4, 0, 512>(span.quarter * 8 + piece * 2 + i / 4), i % 4);
        }
    }
};

// In a format with an f16 scale before each 32 values: that of the piece's block, twice.
INLINE u32 block_scale(Span span, int piece) {
    u32 scales = span.read<u32, 0, 16>(span.quarter);
    return piece / 2 ? both_high(scales) : both_low(scales);
}

struct Q4_0 {
    static constexpr int BYTES = 144;
    static INLINE void decode(Span span, int piece, Piece& out) {
        scale_nibbles<8>(span.read<uint4, 16, 128>(span.quarter * 2 + piece / 2), piece % 2, block_scale(span, piece), out);
    }
};

struct Q5_0 {
    static constexpr int BYTES = 176;
    static INLINE void decode(Span span, int piece, Piece& out) {
        int block = span.quarter * 2 + piece / 2;
        u32 high = span.read<u32, 16, 32>(block) >> piece % 2 * 16;
        uint4 low = span.read<uint4, 48, 128>(block);
        auto code = [&](int i) { return byte_field<4>(word(low, i), piece % 2 * 4) | spread_bits(high >> 4 * i); };
        scale_codes<16>(each_word(code), WHOLE, block_scale(span, piece), out);
    }
};

struct Q8_0 {
    static constexpr int BYTES = 272;
    static INLINE void decode(Span span, int piece, Piece& out) {
        uint4 codes = span.read<uint4, 16, 256>(span.quarter * 4 + piece);
        scale_codes<128>(each_word([&](int i) { return word(codes, i) ^ 0x80808080; }), WHOLE, block_scale(span, piece), out);
    }
};

// In Q4_K and Q5_K: the scale of the piece's 32 values in the low half, and their offset in the high.
INLINE u32 scale_and_offset(Span span, int piece) {
    uint4 head = span.read<uint4, 0, 16>(0);
    // The span's two scales and then its two minimums. The later four of each are split over two bytes.
    u32 pick = 0x5410 + 0x2222 * (span.quarter % 2);
    u32 early = __byte_perm(head.y, head.z, pick);
    u32 late = byte_field<4>(__byte_perm(head.w, head.w >> 4, pick), 0) | byte_field<2, 4>(early, 6);
    u32 four = span.quarter < 2 ? byte_field<6>(early, 0) : late;
    return pair_multiply(pair_subtract(__byte_perm(four, WHOLE, piece / 2 ? 0x5351 : 0x5250), WHOLE), head.x ^ 0x80000000);
}

struct Q4_K {
    static constexpr int BYTES = 144;
    static INLINE void decode(Span span, int piece, Piece& out) {
        u32 both = scale_and_offset(span, piece);
        uint4 bytes = span.read<uint4, 16, 128>(span.quarter * 2 + piece % 2);
        scale_nibbles<0, true>(bytes, piece / 2, both_low(both), out, both_high(both));
    }
};

struct Q5_K {
    static constexpr int BYTES = 176;
    static INLINE void decode(Span span, int piece, Piece& out) {
        u32 both = scale_and_offset(span, piece);
        uint4 high = span.read<uint4, 16, 32>(piece % 2), low = span.read<uint4, 48, 128>(span.quarter * 2 + piece % 2);
        auto code = [&](int i) {
            return byte_field<4>(word(low, i), piece / 2 * 4) | byte_field<1, 4>(word(high, i), span.quarter * 2 + piece / 2);
        };
        scale_codes<0, true>(each_word(code), WHOLE, both_low(both), out, both_high(both));
    }
};

struct Q6_K {
    static constexpr int BYTES = 210;
    static INLINE void decode(Span span, int piece, Piece& out) {
        int half = span.quarter / 2, odd = span.quarter % 2;
        uint4 low = span.read<uint4, 0, 128>(half * 4 + piece), high = span.read<uint4, 128, 64>(half * 2 + piece % 2);
        u32 scales = span.read<u32, 192, 16>(span.quarter) ^ 0x80808080;
        u32 scale = pair_subtract(__byte_perm(scales, WHOLE, 0x5050 + 0x0101 * piece), WHOLE + 0x00800080);
        auto code = [&](int i) {
            return byte_field<4>(word(low, i), odd * 4) | byte_field<2, 4>(word(high, i), odd * 4 + piece / 2 * 2);
        };
        scale_codes<32>(each_word(code), WHOLE, pair_multiply(scale, both_low(span.read<f16, 208, 2>(0))), out);
    }
};
