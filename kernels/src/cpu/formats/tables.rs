//! The formats whose 4-bit codes index a table of 16 values, which one byte shuffle reads.

use half::bf16;
use tandem_model::lookup::{FP4_VALUES, IQ4_VALUES};

use super::{Block, Codes, Quantized, Simd, scale_for_e4m3, unscale_for_e4m3, unsigned};

const IQ4_CODES: [u8; 16] = unsigned(IQ4_VALUES, IQ4_NL::ZERO);
const FP4_CODES: [u8; 16] = unsigned(FP4_VALUES, MXFP4::ZERO);

layout!(IQ4_NL, 0..2);

impl Quantized for IQ4_NL {
    const CODE_BITS: usize = 8;
    const ZERO: u32 = 128;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.simd.shuffle(&IQ4_CODES, block.nibbles(0, quad)))
    }
}

layout!(IQ4_XS, 0..4);

impl Quantized for IQ4_XS {
    const CODE_BITS: usize = 8;
    const ZERO: u32 = IQ4_NL::ZERO;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| block.simd.shuffle(&IQ4_CODES, block.nibbles(1 + 4 * group, quad)))
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, _part: usize) -> S::Floats {
        let simd = block.simd;
        let high = simd.bits(block.bf16(1)) >> (12 + 2 * group) & simd.splat_word(0x30);
        block.f16(0) * (simd.convert(block.field(0, 4 * group, 4) | high) - simd.splat(32.0))
    }
}

layout!(
    MXFP4,
    0..2,
    const BYTES: usize = 18;,
    /// The scale becomes a bf16, which holds each of its values and takes a byte more.
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        let scale = match u16::from(block[0]) {
            subnormal @ 0..2 => bf16::from_bits(0x20 << subnormal),
            exponent => bf16::from_bits((exponent - 1) << 7),
        };
        block.copy_within(1..17, 2);
        block[..2].copy_from_slice(&scale.to_le_bytes());
    },
    fn restore(block: &mut [u8]) {
        let scale = u16::from_le_bytes([block[0], block[1]]);
        block[0] = (if scale < 1 << 7 { scale >> 6 } else { (scale >> 7) + 1 }) as u8;
        block.copy_within(2..18, 1);
    }
);

impl Quantized for MXFP4 {
    const CODE_BITS: usize = 5;
    const ZERO: u32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize) -> Codes<S> {
        quads!(block, |quad| block.simd.shuffle(&FP4_CODES, block.nibbles(0, quad)))
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.bf16(0)
    }
}

layout!(
    NVFP4,
    4..12,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        scale_for_e4m3(&mut block[..12], 0.5);
    },
    fn restore(block: &mut [u8]) {
        unscale_for_e4m3(block, 0.5);
    }
);

impl Quantized for NVFP4 {
    const CODE_BITS: usize = 5;
    const ZERO: u32 = MXFP4::ZERO;
    const SCALES: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| {
            let nibbles = block.fields(1 + 4 * group + quad / 4 * 2 + quad % 2, quad / 2 % 2 * 4, 4, 0);
            block.simd.shuffle(&FP4_CODES, nibbles)
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        block.e4m3(2 * group + part) * block.simd.with_bits(block.word(0))
    }
}
