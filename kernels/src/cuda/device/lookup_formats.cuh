// The formats whose codes index a table. See `formats.cuh`, and the plain decoders in the model crate.
#pragma once
#include "codebook_formats.cuh"

// A table has 16 bytes, each 128 more than its value. Gives those of the 4 nibbles in one half of `codes`.
INLINE u32 look_up(uint4 table, u32 codes, int half) {
    u32 ranks = (codes & 0x77777777) >> 16 * half,
        sides = (codes >> 1 & 0x44444444 | 0x32103210) >> 16 * half;
    return pick_bytes(pick_bytes(in_register(table.x), table.y, ranks),
                      pick_bytes(in_register(table.z), table.w, ranks), sides);
}

// Two pairs from the low or high nibbles of four bytes.
INLINE void scale_from_table(uint4 table, u32 bytes, bool high, Pair scale, Pair* out) {
    UNROLL for (int i = 0; i < 2; i++) {
        out[i] = byte_pair(look_up(table, bytes, i), high, high + 2, 128) * scale;
    }
}

// Codes as in Q4_0, in the field that starts at BEFORE.
template <int BEFORE>
INLINE void scale_from_table(uint4 table, const Span& span, int piece, Pair scale, Piece& out) {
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
    static constexpr int BYTES = 136, SLICES = 1;
    INLINE IQ4_XS(Span span) : BlockScales(span, {}) {
        uint2 head = read<uint2, 0, 8>(0);
        u32 low = head.y >> 8 * quarter, high = head.x >> 16 + 4 * quarter;
        u32 both = low & 15 | (high & 3) << 4 | (low & 0xf0) << 12 | (high & 12) << 18;
        scales = even_bytes(both, 32) * halves(head.x).low();
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_from_table<8>(IQ4_VALUES, *this, piece, scale(piece), out);
    }
};

struct MXFP4 : BlockScales {
    static constexpr int BYTES = 136;
    INLINE MXFP4(Span span) : BlockScales(span, {}) {
        u32 exponents = read<f16, 0, 8>(quarter);
        scales =
            pair_of(__uint_as_float((exponents & 255) << 23) / 2, __uint_as_float(exponents >> 8 << 23) / 2);
    }
    INLINE void decode(int piece, Piece& out) const {
        scale_from_table<8>(FP4_VALUES, *this, piece, scale(piece), out);
    }
};

// Two of four E4M3 bytes as f16, divided by 256.
INLINE Pair from_e4m3(u32 bytes, int pair) {
    u32 high = __byte_perm(bytes, 0, pair ? 0x3424 : 0x1404);
    return halves(high & 0x80008000 | high >> 1 & 0x3f803f80);
}

struct NVFP4 : PieceScales {
    static constexpr int BYTES = 152, SLICES = 2;
    INLINE NVFP4(Span span) : PieceScales{span} {
        float unit = read<float, 0, 8>(quarter / 2) * 128;
        UNROLL for (int i = 0; i < 2; i++) {
            float2 pair = from_e4m3(read<u32, 8, 16>(quarter), i).wide();
            scales[i] = pair_of(pair.x * unit, pair.y * unit);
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
    static constexpr int BYTES = 264, SLICES = 2;
    Pair scale;
    INLINE FP8(Span span) : Span(span), scale(pair_of(read<float, 0, 8>(quarter / 2) * 256, 0).low()) {}
    INLINE void decode(int piece, Piece& out) const {
        uint4 bytes = read<uint4, 8, 256>(quarter * 4 + piece);
        UNROLL for (int i = 0; i < 8; i++) { out[i] = from_e4m3(word(bytes, i / 2), i % 2) * scale; }
    }
};
