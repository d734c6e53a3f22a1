// One routine for each weight format, which every matrix kernel shares.
//
// A matrix is kept as strips of 16 rows, and a strip as tiles of 256 columns. A tile holds the stored bytes
// unchanged, sorted into one plane for each field of the format's blocks (see `packing.rs`). Four lanes
// share a row, each with a span of 64 columns, so a lane needs few of the row's scales. A format is made
// from a span, which reads those scales, and `decode` gives one piece of it: 16 values, as 8 pairs of f16.
#pragma once
#include "operand.cuh"

struct Span {
    const uint4* tile;
    u32 row, quarter;

    // Reads from the field that starts BEFORE bytes into each 256 values and takes BYTES of them.
    template <typename T, int BEFORE, int BYTES>
    INLINE T read(u32 index) const {
        u32 at = index * sizeof(T), place = row * BYTES + at;
        if constexpr (BYTES % 64 == 0) {
            constexpr u32 QUARTER = BYTES / 4;
            place = (row % 2 * (QUARTER / 16) + at % QUARTER / 16) * 512 + (row / 2 * 4 + at / QUARTER) * 16 +
                    at % 16;
        }
        return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(tile) + BEFORE * STRIP_ROWS + place);
    }
};

typedef u32 Piece[8];

// Under the byte 0x64, a byte is the f16 value 1024 + byte. Under 0x54, it is 64 + byte / 16.
constexpr u32 WHOLE = 0x64006400, SIXTEENTHS = 0x54005400;

// (code - zero) * scale + offset for the 16 bytes of `codes`, where `base` is WHOLE or SIXTEENTHS.
template <bool OFFSET = false>
INLINE void scale_codes(uint4 codes, u32 base, u32 zero, u32 scale, Piece& out, u32 offset = 0) {
    zero = base + zero * (base == WHOLE ? 0x010001 : 0x100010);
    UNROLL for (int i = 0; i < 8; i++) {
        u32 pair = pair_subtract(__byte_perm(word(codes, i / 2), base, i % 2 ? 0x5352 : 0x5150), zero);
        out[i] = OFFSET ? pair_multiply_add(pair, scale, offset) : pair_multiply(pair, scale);
    }
}

// Bits `shift` to `shift + BITS` of each byte, moved to start at bit `TO`.
template <int BITS, int TO = 0>
INLINE u32 byte_field(u32 bytes, int shift) {
    return __funnelshift_r(bytes, bytes, shift - TO) & (((1 << BITS) - 1) << TO) * 0x01010101u;
}

// Four bits, one to a byte, at bit 4.
INLINE u32 spread_bits(u32 bits) { return (bits & 15) * 0x02040810 & 0x10101010; }

// The low or high halves of 16 bytes, each scaled where it stands.
template <bool OFFSET = false>
INLINE void scale_nibbles(uint4 bytes, bool high, u32 zero, u32 scale, Piece& out, u32 offset = 0) {
    u32 mask = high ? 0xf0f0f0f0 : 0x0f0f0f0f;
    scale_codes<OFFSET>(each_word([&](int i) { return word(bytes, i) & mask; }), high ? SIXTEENTHS : WHOLE,
                        zero, scale, out, offset);
}

// F32 and BF16 weights are rounded to this when they are loaded.
struct F16 : Span {
    static constexpr int BYTES = 512;
    INLINE F16(Span span) : Span(span) {}
    INLINE void decode(int piece, Piece& out) const {
        UNROLL for (int i = 0; i < 8; i++) {
            out[i] = word(read<uint4, 0, 512>(quarter * 8 + piece * 2 + i / 4), i % 4);
        }
    }
};

// A format with a scale for each 32 values.
struct BlockScales : Span {
    u32 scales;
    INLINE BlockScales(Span span, u32 scales) : Span(span), scales(scales) {}
    // For one in which they are f16, and come first.
    INLINE BlockScales(Span span) : BlockScales(span, span.read<u32, 0, 16>(span.quarter)) {}
    INLINE u32 scale(int piece) const { return piece / 2 ? both_high(scales) : both_low(scales); }
};

// A piece of a block of 32 whose fifth bits are in the field that starts at BEFORE, with the nibbles behind
// it.
template <int BEFORE>
INLINE uint4 five_bit_codes(const Span& span, int piece) {
    u32 block = span.quarter * 2 + piece / 2, high = span.read<u32, BEFORE, 32>(block) >> piece % 2 * 16;
    uint4 low = span.read<uint4, BEFORE + 32, 128>(block);
    return each_word(
        [&](int i) { return byte_field<4>(word(low, i), piece % 2 * 4) | spread_bits(high >> 4 * i); });
}

struct Q4_0 : BlockScales {
    static constexpr int BYTES = 144;
    using BlockScales::BlockScales;
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles(read<uint4, 16, 128>(quarter * 2 + piece / 2), piece % 2, 8, scale(piece), out);
    }
};

struct Q5_0 : BlockScales {
    static constexpr int BYTES = 176;
    using BlockScales::BlockScales;
    INLINE void decode(int piece, Piece& out) const {
        scale_codes(five_bit_codes<16>(*this, piece), WHOLE, 16, scale(piece), out);
    }
};

struct Q8_0 : BlockScales {
    static constexpr int BYTES = 272;
    using BlockScales::BlockScales;
    INLINE void decode(int piece, Piece& out) const {
        uint4 codes = read<uint4, 16, 256>(quarter * 4 + piece);
        scale_codes(each_word([&](int i) { return word(codes, i) ^ 0x80808080; }), WHOLE, 128, scale(piece),
                    out);
    }
};

struct INT4_G32 : BlockScales {
    static constexpr int BYTES = 152;
    using BlockScales::BlockScales;
    INLINE void decode(int piece, Piece& out) const {
        u32 block = quarter * 2 + piece / 2;
        scale_nibbles(read<uint4, 24, 128>(block), piece % 2, read<u8, 16, 8>(block), scale(piece), out);
    }
};

// Groups of 4-bit integers that cover one span or two.
template <int GROUPS>
struct Groups : Span {
    static constexpr int BYTES = 128 + 3 * GROUPS;
    u32 scale, zero;
    INLINE Groups(Span span)
        : Span(span),
          scale(both_low(read<f16, 0, 2 * GROUPS>(quarter * GROUPS / 4))),
          zero(read<u8, 2 * GROUPS, GROUPS>(quarter * GROUPS / 4)) {}
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles(read<uint4, 3 * GROUPS, 128>(quarter * 2 + piece / 2), piece % 2, zero, scale, out);
    }
};

using INT4_G64 = Groups<4>;
using INT4_G128 = Groups<2>;

// A format with a scale and an offset for each 32 values.
struct BlockOffsets : Span {
    uint2 halves;  // for each half of the span: the scale, and then the offset
    INLINE u32 scale(int piece) const { return both_low(piece / 2 ? halves.y : halves.x); }
    INLINE u32 offset(int piece) const { return both_high(piece / 2 ? halves.y : halves.x); }
};

struct Q4_1 : BlockOffsets {
    static constexpr int BYTES = 160;
    INLINE Q4_1(Span span) : BlockOffsets{span, span.read<uint2, 0, 32>(span.quarter)} {}
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles<true>(read<uint4, 32, 128>(quarter * 2 + piece / 2), piece % 2, 0, scale(piece), out,
                            offset(piece));
    }
};

struct Q5_1 : Q4_1 {
    static constexpr int BYTES = 192;
    using Q4_1::Q4_1;
    INLINE void decode(int piece, Piece& out) const {
        scale_codes<true>(five_bit_codes<32>(*this, piece), WHOLE, 0, scale(piece), out, offset(piece));
    }
};

struct Q4_K : BlockOffsets {
    static constexpr int BYTES = 144;
    INLINE Q4_K(Span span) : BlockOffsets{span} {
        uint4 head = read<uint4, 0, 16>(0);
        // The span's two scales and then its two minimums. The later four of each are split over two bytes.
        u32 pick = quarter % 2 ? 0x7632 : 0x5410;
        u32 early = __byte_perm(head.y, head.z, pick);
        u32 late = byte_field<4>(__byte_perm(head.w, head.w >> 4, pick), 0) | byte_field<2, 4>(early, 6);
        u32 four = quarter < 2 ? byte_field<6>(early, 0) : late, units = head.x ^ 0x80000000;
        halves.x = pair_multiply(pair_subtract(__byte_perm(four, WHOLE, 0x5250), WHOLE), units);
        halves.y = pair_multiply(pair_subtract(__byte_perm(four, WHOLE, 0x5351), WHOLE), units);
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles<true>(read<uint4, 16, 128>(quarter * 2 + piece % 2), piece / 2, 0, scale(piece), out,
                            offset(piece));
    }
};

struct Q5_K : Q4_K {
    static constexpr int BYTES = 176;
    using Q4_K::Q4_K;
    INLINE void decode(int piece, Piece& out) const {
        uint4 high = read<uint4, 16, 32>(piece % 2), low = read<uint4, 48, 128>(quarter * 2 + piece % 2);
        auto code = [&](int i) {
            return byte_field<4>(word(low, i), piece / 2 * 4) |
                   byte_field<1, 4>(word(high, i), quarter * 2 + piece / 2);
        };
        scale_codes<true>(each_word(code), WHOLE, 0, scale(piece), out, offset(piece));
    }
};

// A format with a scale for each piece.
struct PieceScales : Span {
    u32 scales[2];

    // From four bytes, less `zero`, times the f16 in the low half of `unit`.
    INLINE void set_scales(u32 bytes, u32 zero, u32 unit) {
        UNROLL for (int i = 0; i < 2; i++) {
            scales[i] = pair_multiply(
                pair_subtract(__byte_perm(bytes, WHOLE, i ? 0x5352 : 0x5150), WHOLE + zero * 0x10001),
                both_low(unit));
        }
    }

    INLINE u32 scale(int piece) const {
        u32 pair = piece / 2 ? scales[1] : scales[0];
        return piece % 2 ? both_high(pair) : both_low(pair);
    }

    // A piece's codes from the field of two bits for each value that starts at BEFORE, moved to bit TO.
    template <int BEFORE, int TO = 0>
    INLINE uint4 two_bit_codes(int piece) const {
        uint4 bytes = read<uint4, BEFORE, 64>(quarter / 2 * 2 + piece % 2);
        return each_word(
            [&](int i) { return byte_field<2, TO>(word(bytes, i), quarter % 2 * 4 + piece / 2 * 2); });
    }
};

struct Q2_K : PieceScales {
    static constexpr int BYTES = 84;
    PieceScales offsets;
    INLINE Q2_K(Span span) : PieceScales{span}, offsets{span} {
        u32 both = read<u32, 0, 16>(quarter), units = read<u32, 80, 4>(0) ^ 0x80000000;
        set_scales(byte_field<4>(both, 0), 0, units);
        offsets.set_scales(byte_field<4>(both, 4), 0, units >> 16);
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_codes<true>(two_bit_codes<16>(piece), WHOLE, 0, scale(piece), out, offsets.scale(piece));
    }
};

struct Q3_K : PieceScales {
    static constexpr int BYTES = 110;
    INLINE Q3_K(Span span) : PieceScales{span} {
        u32 low = byte_field<4>(read<u32, 96, 12>(quarter % 2), quarter / 2 * 4);
        set_scales(low | byte_field<2, 4>(read<u32, 96, 12>(2), 2 * quarter), 32, read<f16, 108, 2>(0));
    }
    INLINE void decode(int piece, Piece& out) const {
        uint4 low = two_bit_codes<32>(piece), high = read<uint4, 0, 32>(piece % 2);
        auto code = [&](int i) {
            return word(low, i) | byte_field<1, 2>(word(high, i), quarter * 2 + piece / 2);
        };
        scale_codes(each_word(code), WHOLE, 4, scale(piece), out);
    }
};

struct Q6_K : PieceScales {
    static constexpr int BYTES = 210;
    INLINE Q6_K(Span span) : PieceScales{span} {
        set_scales(read<u32, 192, 16>(quarter) ^ 0x80808080, 128, read<f16, 208, 2>(0));
    }
    INLINE void decode(int piece, Piece& out) const {
        uint4 low = read<uint4, 0, 128>(quarter / 2 * 4 + piece), high = two_bit_codes<128, 4>(piece);
        auto code = [&](int i) { return byte_field<4>(word(low, i), quarter % 2 * 4) | word(high, i); };
        scale_codes(each_word(code), WHOLE, 32, scale(piece), out);
    }
};
