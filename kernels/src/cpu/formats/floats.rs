//! The formats whose values are floats.

use super::{Block, Float, Simd, scale_for_e4m3, unscale_for_e4m3};

layout!(F32, 0..0);

impl Float for F32 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>, _column: usize) -> S::Floats {
        block.simd.with_bits(block.word(0))
    }
}

layout!(F16, 0..2);

impl Float for F16 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>, _column: usize) -> S::Floats {
        block.f16(0)
    }
}

layout!(BF16, 0..2);

impl Float for BF16 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>, _column: usize) -> S::Floats {
        block.bf16(0)
    }
}

layout!(
    FP8,
    4..132,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        scale_for_e4m3(block, 1.0);
    },
    fn restore(block: &mut [u8]) {
        unscale_for_e4m3(block, 1.0);
    }
);

impl Float for FP8 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>, column: usize) -> S::Floats {
        block.e4m3(column) * block.simd.with_bits(block.word(0))
    }
}
