// The formats whose codes index a table. See `formats.cuh`, and the plain decoders in the model crate.
#pragma once
#include "formats.cuh"
#include "tables.cuh"

// A table has 16 bytes, each 128 more than its value. Gives those of the 4 nibbles in the low half of
// `codes`.
INLINE u32 look_up(uint4 table, u32 codes) {
    u32 low = __byte_perm(table.x, table.y, codes & 0x7777),
        high = __byte_perm(table.z, table.w, codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// Two pairs from the low or high nibbles of four bytes.
INLINE void scale_from_table(uint4 table, u32 bytes, bool high, u32 scale, u32* out) {
    UNROLL for (int i = 0; i < 2; i++) {
        u32 pair = __byte_perm(look_up(table, bytes >> 16 * i), WHOLE, high ? 0x5351 : 0x5250);
        out[i] = pair_multiply(pair_subtract(pair, WHOLE + 128 * 0x10001), scale);
    }
}

// Codes as in Q4_0, in the field that starts at BEFORE.
template <int BEFORE>
INLINE void scale_from_table(uint4 table, const Span& span, int piece, u32 scale, Piece& out) {
    uint4 bytes = span.read<uint4, BEFORE, 128>(span.quarter * 2 + piece / 2);
    UNROLL for (int i = 0; i < 4; i++) scale_from_table(table, word(bytes, i), piece % 2, scale, out + 2 * i);
}

struct IQ4_NL : BlockScales {
    static constexpr int BYTES = 144;
    using BlockScales::BlockScales;
    INLINE void decode(int piece, Piece& out) const {
        scale_from_table<16>(IQ4_VALUES, *this, piece, scale(piece), out);
    }
};

struct IQ4_XS : BlockScales {
    static constexpr int BYTES = 136;
    INLINE IQ4_XS(Span span) : BlockScales(span, 0) {
        uint2 head = read<uint2, 0, 8>(0);
        u32 low = head.y >> 8 * quarter, high = head.x >> 16 + 4 * quarter;
        u32 both = low & 15 | (high & 3) << 4 | (low & 0xf0) << 12 | (high & 12) << 18;
        scales = pair_multiply(pair_subtract(both | WHOLE, WHOLE + 32 * 0x10001), both_low(head.x));
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_from_table<8>(IQ4_VALUES, *this, piece, scale(piece), out);
    }
};

struct MXFP4 : BlockScales {
    static constexpr int BYTES = 136;
    INLINE MXFP4(Span span) : BlockScales(span, 0) {
        u32 exponents = read<f16, 0, 8>(quarter);
        scales =
            pack(__uint_as_float((exponents & 255) << 23) / 2, __uint_as_float(exponents >> 8 << 23) / 2);
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_from_table<8>(FP4_VALUES, *this, piece, scale(piece), out);
    }
};

// Two of four E4M3 bytes as f16, divided by 256.
INLINE u32 from_e4m3(u32 bytes, int pair) {
    u32 high = __byte_perm(bytes, 0, pair ? 0x3424 : 0x1404);
    return high & 0x80008000 | high >> 1 & 0x3f803f80;
}

struct NVFP4 : PieceScales {
    static constexpr int BYTES = 152;
    INLINE NVFP4(Span span) : PieceScales{span} {
        float unit = read<float, 0, 8>(quarter / 2) * 128;
        UNROLL for (int i = 0; i < 2; i++) {
            float2 pair = unpack(from_e4m3(read<u32, 8, 16>(quarter), i));
            scales[i] = pack(pair.x * unit, pair.y * unit);
        }
    }
    INLINE void decode(int piece, Piece& out) const {
        uint4 bytes = read<uint4, 24, 128>(quarter * 2 + piece / 2);
        UNROLL for (int i = 0; i < 4; i++) {
            scale_from_table(FP4_VALUES, word(bytes, piece % 2 * 2 + i % 2), i / 2, scale(piece),
                             out + 2 * i);
        }
    }
};

struct FP8 : Span {
    static constexpr int BYTES = 264;
    u32 scale;
    INLINE FP8(Span span) : Span(span), scale(both_low(pack(read<float, 0, 8>(quarter / 2) * 256, 0))) {}
    INLINE void decode(int piece, Piece& out) const {
        uint4 bytes = read<uint4, 8, 256>(quarter * 4 + piece);
        UNROLL for (int i = 0; i < 8; i++) {
            out[i] = pair_multiply(from_e4m3(word(bytes, i / 2), i % 2), scale);
        }
    }
};

// A format with a codebook of magnitudes, a byte of signs for each 8 weights, and scales of (2s + 1) / PARTS.
template <int PARTS>
struct Codebook : PieceScales {
    INLINE Codebook(Span span) : PieceScales{span} {}

    // From a byte with an `s` for each piece.
    INLINE void set_odd_scales(u32 bytes) {
        UNROLL for (int i = 0; i < 2; i++) {
            u32 odd = pair_subtract(__byte_perm(2 * bytes + 0x01010101, WHOLE, i ? 0x5352 : 0x5150), WHOLE);
            scales[i] = pair_multiply(pair_multiply(odd, pack(1.0f / PARTS, 1.0f / PARTS)),
                                      both_low(read<f16, 0, 2>(0)));
        }
    }

    // The same from two nibbles, each for two pieces, or from four.
    INLINE void set_odd_scales(u32 first, u32 second) {
        set_odd_scales(first * 0x0101 + second * 0x01010000);
    }
    INLINE void set_nibble_scales(u32 four) {
        set_odd_scales(__byte_perm(four, four >> 4, 0x5140) & 0x0f0f0f0f);
    }

    // `signs` has 16 bits.
    INLINE void apply(uint4 magnitudes, u32 signs, int piece, Piece& out) const {
        scale_codes(magnitudes, WHOLE, 0, scale(piece), out);
        UNROLL for (int i = 0; i < 8; i++) {
            out[i] ^= (signs >> i / 4 * 8 & 255) * (0x40008000 >> i % 4 * 2) & 0x80008000;
        }
    }

    // The same from two entries of 8.
    INLINE void apply(const u32* book, u32 first, u32 second, u32 signs, int piece, Piece& out) const {
        uint2 low = __ldg(reinterpret_cast<const uint2*>(book) + first),
              high = __ldg(reinterpret_cast<const uint2*>(book) + second);
        apply({low.x, low.y, high.x, high.y}, signs, piece, out);
    }
};

// Two runs of 7 stored signs, each with an eighth that makes the count of negatives even.
INLINE u32 with_parity(u32 first, u32 second) {
    first &= 127, second &= 127;
    return first | __popc(first) % 2 << 7 | (second | __popc(second) % 2 << 7) << 8;
}

struct IQ2_XXS : Codebook<8> {
    static constexpr int BYTES = 66;
    uint4 words;
    INLINE IQ2_XXS(Span span) : Codebook(span), words(read<uint4, 2, 64>(quarter)) {
        set_odd_scales(words.y >> 28, words.w >> 28);
    }
    INLINE void decode(int piece, Piece& out) const {
        u32 entries = word(words, piece / 2 * 2) >> piece % 2 * 16,
            signs = word(words, piece / 2 * 2 + 1) >> piece % 2 * 14;
        apply(IQ2_XXS_BOOK, entries & 255, entries >> 8 & 255, with_parity(signs, signs >> 7), piece, out);
    }
};

struct IQ2_XS : Codebook<8> {
    static constexpr int BYTES = 74;
    INLINE IQ2_XS(Span span) : Codebook(span) { set_nibble_scales(read<f16, 66, 8>(quarter)); }
    INLINE void decode(int piece, Piece& out) const {
        u32 both = word(read<uint4, 2, 64>(quarter), piece);
        apply(IQ2_XS_BOOK, both & 511, both >> 16 & 511, with_parity(both >> 9, both >> 25), piece, out);
    }
};

struct IQ2_S : Codebook<8> {
    static constexpr int BYTES = 82;
    INLINE IQ2_S(Span span) : Codebook(span) { set_nibble_scales(read<f16, 74, 8>(quarter)); }
    INLINE void decode(int piece, Piece& out) const {
        u32 low = read<f16, 2, 32>(quarter * 4 + piece), high = read<f16, 66, 8>(quarter) >> 4 * piece;
        apply(IQ2_S_BOOK, low & 255 | (high & 3) << 8, low >> 8 | (high & 12) << 6,
              read<f16, 34, 32>(quarter * 4 + piece), piece, out);
    }
};

struct IQ3_XXS : Codebook<4> {
    static constexpr int BYTES = 98;
    uint2 extras;
    INLINE IQ3_XXS(Span span) : Codebook(span), extras(read<uint2, 66, 32>(quarter)) {
        set_odd_scales(extras.x >> 28, extras.y >> 28);
    }
    INLINE void decode(int piece, Piece& out) const {
        u32 entries = word(read<uint4, 2, 64>(quarter), piece),
            signs = (piece / 2 ? extras.y : extras.x) >> piece % 2 * 14;
        apply(each_word([&](int i) { return __ldg(IQ3_XXS_BOOK + (entries >> 8 * i & 255)); }),
              with_parity(signs, signs >> 7), piece, out);
    }
};

struct IQ3_S : Codebook<1> {
    static constexpr int BYTES = 110;
    INLINE IQ3_S(Span span) : Codebook(span) {
        u32 both = read<u8, 106, 4>(quarter);
        set_odd_scales(both & 15, both >> 4);
    }
    INLINE void decode(int piece, Piece& out) const {
        u32 low = word(read<uint4, 2, 64>(quarter), piece), high = read<f16, 66, 8>(quarter) >> 4 * piece;
        auto entry = [&](int i) { return __ldg(IQ3_S_BOOK + (low >> 8 * i & 255 | (high >> i & 1) << 8)); };
        apply(each_word(entry), read<f16, 74, 32>(quarter * 4 + piece), piece, out);
    }
};
