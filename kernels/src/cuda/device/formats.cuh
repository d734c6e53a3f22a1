// One routine for each weight format, which every matrix kernel shares. A format is made from a span, and
// then reads its scales. `decode` gives one of the span's four pieces of 16 values.
#pragma once
#include "span.cuh"

typedef Pair Piece[8];

// (code - zero) * scale + offset for the 16 bytes of `codes`, in which they start at bit `shift`.
template <bool OFFSET = false>
INLINE void scale_codes(uint4 codes, u32 zero, Pair scale, Piece& out, Pair offset = {}, int shift = 0) {
    UNROLL for (int i = 0; i < 8; i++) {
        Pair pair = byte_pair(word(codes, i / 2), i % 2 * 2, i % 2 * 2 + 1, zero, shift);
        out[i] = OFFSET ? multiply_add(pair, scale, offset) : pair * scale;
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
INLINE void scale_nibbles(uint4 bytes, bool high, u32 zero, Pair scale, Piece& out, Pair offset = {}) {
    u32 mask = high ? 0xf0f0f0f0 : 0x0f0f0f0f;
    scale_codes<OFFSET>(each_word([&](int i) { return word(bytes, i) & mask; }), zero, scale, out, offset,
                        4 * high);
}

// F32 and BF16 weights are rounded to this when they are loaded.
struct F16 : Span {
    static constexpr int BYTES = 512, SLICES = 4;
    INLINE F16(Span span) : Span(span) {}
    INLINE void decode(int piece, Piece& out) const {
        UNROLL for (int i = 0; i < 8; i++) {
            out[i] = halves(word(read<uint4, 0, 512>(quarter * 8 + piece * 2 + i / 4), i % 4));
        }
    }
};

// A format with a scale for each 32 values.
struct BlockScales : Span {
    static constexpr int SLICES = 4;
    Pair scales;
    INLINE BlockScales(Span span, Pair scales) : Span(span), scales(scales) {}
    // For one in which they are f16, and come first.
    INLINE BlockScales(Span span) : BlockScales(span, halves(span.read<u32, 0, 16>(span.quarter))) {}
    INLINE Pair scale(int piece) const { return piece / 2 ? scales.high() : scales.low(); }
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
        scale_codes(five_bit_codes<16>(*this, piece), 16, scale(piece), out);
    }
};

struct Q8_0 : BlockScales {
    static constexpr int BYTES = 272;
    using BlockScales::BlockScales;
    INLINE void decode(int piece, Piece& out) const {
        uint4 codes = read<uint4, 16, 256>(quarter * 4 + piece);
        scale_codes(each_word([&](int i) { return word(codes, i) ^ 0x80808080; }), 128, scale(piece), out);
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
    static constexpr int BYTES = 128 + 3 * GROUPS, SLICES = GROUPS;
    Pair scale;
    u32 zero;
    INLINE Groups(Span span)
        : Span(span),
          scale(halves(read<f16, 0, 2 * GROUPS>(quarter * GROUPS / 4)).low()),
          zero(read<u8, 2 * GROUPS, GROUPS>(quarter * GROUPS / 4)) {}
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles(read<uint4, 3 * GROUPS, 128>(quarter * 2 + piece / 2), piece % 2, zero, scale, out);
    }
};

using INT4_G64 = Groups<4>;
using INT4_G128 = Groups<2>;

// A format with a scale and an offset for each 32 values.
struct BlockOffsets : Span {
    Pair first, second;  // for each half of the span: the scale, and then the offset
    INLINE Pair scale(int piece) const { return (piece / 2 ? second : first).low(); }
    INLINE Pair offset(int piece) const { return (piece / 2 ? second : first).high(); }
};

struct Q4_1 : BlockOffsets {
    static constexpr int BYTES = 160, SLICES = 4;
    INLINE Q4_1(Span span) : BlockOffsets{span} {
        uint2 both = read<uint2, 0, 32>(quarter);
        first = halves(both.x), second = halves(both.y);
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_nibbles<true>(read<uint4, 32, 128>(quarter * 2 + piece / 2), piece % 2, 0, scale(piece), out,
                            offset(piece));
    }
};

struct Q5_1 : Q4_1 {
    static constexpr int BYTES = 192;
    using Q4_1::Q4_1;
    INLINE void decode(int piece, Piece& out) const {
        scale_codes<true>(five_bit_codes<32>(*this, piece), 0, scale(piece), out, offset(piece));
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
        u32 four = quarter < 2 ? byte_field<6>(early, 0) : late;
        Pair units = halves(head.x ^ 0x80000000);
        first = byte_pair(four, 0, 2, 0) * units, second = byte_pair(four, 1, 3, 0) * units;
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
        scale_codes<true>(each_word(code), 0, scale(piece), out, offset(piece));
    }
};

// A format with a scale for each piece.
struct PieceScales : Span {
    Pair scales[2];

    // From four bytes, less `zero`, times the f16 in the low half of `unit`.
    INLINE void set_scales(u32 bytes, u32 zero, u32 unit) {
        UNROLL for (int i = 0; i < 2; i++) scales[i] =
            byte_pair(bytes, 2 * i, 2 * i + 1, zero) * halves(unit).low();
    }

    INLINE Pair scale(int piece) const {
        Pair both = piece / 2 ? scales[1] : scales[0];
        return piece % 2 ? both.high() : both.low();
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
        // Two pieces share a shift, and the later is scaled where it then stands.
        uint4 bytes = read<uint4, 16, 64>(quarter / 2 * 2 + piece % 2);
        auto code = [&](int i) { return word(bytes, i) >> quarter % 2 * 4 & 0x03030303 << piece / 2 * 2; };
        scale_codes<true>(each_word(code), 0, scale(piece), out, offsets.scale(piece), piece / 2 * 2);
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
        scale_codes(each_word(code), 4, scale(piece), out);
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
        scale_codes(each_word(code), 32, scale(piece), out);
    }
};
