// The formats whose magnitudes come from a codebook. `codebooks.rs` recodes their blocks and their books.
//
// A block has an f16, each index's low byte, a word of signs for each 32 values, the indices' high bits, and
// 4-bit scales. Integers are used as subnormal f16 values, which saves an instruction for each pair. The
// blocks' f16 are raised as far as they can be to make up for it, and `Segment::unit` undoes both.
#pragma once
#include "formats.cuh"
#include "tables.cuh"

// An entry has SIZE magnitudes, and a block SCALES scales.
template <const u32* BOOK, int SIZE, int HIGH_BITS, int SCALES>
struct Codebook : Span {
    static constexpr int LOWS = 256 / SIZE, HIGHS = LOWS * HIGH_BITS / 8;
    static constexpr int BYTES = 2 + LOWS + 32 + HIGHS + SCALES / 2, BOOK_WORDS = 256 << HIGH_BITS;
    static INLINE const u32* stored_book() { return BOOK; }
    uint4 lows;
    uint2 signs;
    Pair scales[2];

    INLINE Codebook(Span span) : Span(span), signs(read<uint2, 2 + LOWS, 32>(quarter)) {
        if constexpr (SIZE == 4) {
            lows = read<uint4, 2, LOWS>(quarter);
        } else {
            uint2 two = read<uint2, 2, LOWS>(quarter);
            lows = {two.x, two.y};
        }
        UNROLL for (int i = 0; i < SCALES / 8; i++) {
            u32 nibbles = read<u32, BYTES - SCALES / 2, SCALES / 2>(i);
            u32 odd = __funnelshift_r(nibbles, nibbles, 4 * quarter - 1) & 0x1e001e | 0x10001;
            scales[i] = even_bytes(odd, 0) * halves(read<f16, 0, 2>(0)).low();
        }
    }

    // One of the span's entries. A dot product picks the index and makes an offset of it in one instruction.
    INLINE u32 entry(int index) const {
        u32 low = word(lows, index / 4), offset;
        if constexpr (HIGH_BITS == 0) {
            offset = dot_bytes(low, 4 << index % 4 * 8);
        } else {
            int bit = index / 4 * HIGH_BITS;
            u32 high = byte_field<HIGH_BITS>(read<u32, 34 + LOWS, HIGHS>(bit / 2), 2 * quarter + bit % 2);
            u32 two = __byte_perm(low, high, index & 2 ? 0x7362 : 0x5140);
            offset = dot_halves(two, 4 << index % 2 * 8);
        }
        return *reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(book) + offset);
    }

    INLINE void decode(int piece, Piece& out) const {
        int index = piece * SCALES / 16;
        Pair both = index / 2 ? scales[1] : scales[0], scale = index % 2 ? both.high() : both.low();
        u32 bits = piece / 2 ? signs.y : signs.x;
        UNROLL for (int i = 0; i < 16 / SIZE; i++) {
            u32 codes = entry(piece * 16 / SIZE + i);
            // A plain shift, where no sign wraps round, can go to a less busy pipe.
            int turn = (piece % 2 * 16 / SIZE + i) * 8 / SIZE;
            u32 turned = turn <= (SIZE == 4 ? 10 : 2) ? bits << turn : __funnelshift_l(bits, bits, turn);
            if constexpr (SIZE == 4) {
                // Each half has two magnitudes of 5 bits, each with its sign 10 bits above its start.
                codes |= turned & 0x84008400;
                out[2 * i] = halves(codes & 0x83e083e0) * scale;
                out[2 * i + 1] = halves(codes << 5 & 0x83e083e0) * scale;
            } else {
                // Each nibble has a magnitude's rank, and with its sign picks a byte: 128 more than the
                // value.
                codes |= turned & 0x44444444;
                Pair offset = both * halves(0x80808080);  // -128 subnormal steps
                UNROLL for (int pair = 0; pair < 4; pair++) {
                    u32 bytes = pick_bytes(in_register(IQ2_VALUES.x), IQ2_VALUES.y,
                                           pair / 2 ? dot_halves(codes, 1 << 8) : codes);
                    out[4 * i + pair] =
                        multiply_add(halves(__byte_perm(bytes, 0, pair % 2 ? 0x4342 : 0x4140)), scale,
                                     index % 2 ? offset.high() : offset.low());
                }
            }
        }
    }
};

using IQ2_XXS = Codebook<IQ2_XXS_BOOK, 8, 0, 8>;
using IQ2_XS = Codebook<IQ2_XS_BOOK, 8, 1, 16>;
using IQ2_S = Codebook<IQ2_S_BOOK, 8, 2, 16>;
using IQ3_XXS = Codebook<IQ3_XXS_BOOK, 4, 0, 8>;
using IQ3_S = Codebook<IQ3_S_BOOK, 4, 1, 8>;
