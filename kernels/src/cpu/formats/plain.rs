//! The formats whose codes are numbers, with one scale for each block.

use half::f16;

use super::{Block, Codes, Quantized, Simd, spread_bits};

layout!(Q4_0, 0..2);

impl Quantized for Q4_0 {
    const CODE_BITS: usize = 4;
    const ZERO: u32 = 8;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.nibbles(0, quad))
    }
}

layout!(
    Q5_0,
    0..2,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        spread_bits(&mut block[2..6]);
    }
);

impl Quantized for Q5_0 {
    const CODE_BITS: usize = 5;
    const ZERO: u32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.nibbles(1, quad) | block.spread_bit(0, quad, 4))
    }
}

layout!(
    Q8_0,
    0..2,
    /// Makes the codes unsigned.
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        block[2..].iter_mut().for_each(|code| *code ^= 0x80);
    }
);

impl Quantized for Q8_0 {
    const CODE_BITS: usize = 8;
    const ZERO: u32 = 128;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.word(quad))
    }
}

layout!(Q4_1, 0..4);

impl Quantized for Q4_1 {
    const CODE_BITS: usize = 4;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.nibbles(0, quad))
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.simd.splat(0.0) - block.f16(1)
    }
}

layout!(
    Q5_1,
    0..4,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        spread_bits(&mut block[4..8]);
    }
);

impl Quantized for Q5_1 {
    const CODE_BITS: usize = 5;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.nibbles(1, quad) | block.spread_bit(0, quad, 4))
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.simd.splat(0.0) - block.f16(1)
    }
}

/// The zero point becomes an f16, which takes a byte more.
macro_rules! int4 {
    ($name:ident, $bytes:literal) => {
        layout!(
            $name,
            0..4,
            const BYTES: usize = $bytes;,
            #[inline(always)]
            fn recode(block: &mut [u8]) {
                let zero = f16::from(block[2]);
                block.copy_within(3..$bytes - 1, 4);
                block[2..4].copy_from_slice(&zero.to_le_bytes());
            },
            fn restore(block: &mut [u8]) {
                block[2] = f16::from_le_bytes([block[2], block[3]]).to_f32() as u8;
                block.copy_within(4..$bytes, 3);
            }
        );

        impl Quantized for $name {
            const CODE_BITS: usize = 4;
            const MINIMUMS: bool = true;

            #[inline(always)]
            fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
                quads!(block, |quad| block.nibbles(4 * group, quad))
            }

            #[inline(always)]
            fn minimum<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
                block.f16(0) * block.f16(1)
            }
        }
    };
}

int4!(INT4_G32, 20);
int4!(INT4_G64, 36);
int4!(INT4_G128, 68);
