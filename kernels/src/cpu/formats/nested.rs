//! The K formats, whose codes are numbers, and whose groups have small scales within the block's.

use super::{Block, Codes, Quantized, Simd};

/// Takes a word for each quad, whose bytes have a bit for each group. Gives a word for each group, whose bytes
/// have a bit for each quad, so that a group's top bits are one load.
#[inline(always)]
fn group_top_bits(bytes: &mut [u8]) {
    let mut words: [u32; 8] = bytemuck::pod_read_unaligned(bytes);
    for (distance, lower) in [(1, 0x5555_5555), (2, 0x3333_3333), (4, 0x0f0f_0f0f)] {
        for first in (0..words.len()).filter(|first| first & distance == 0) {
            let different = (words[first] >> distance ^ words[first + distance]) & lower;
            words[first] ^= different << distance;
            words[first + distance] ^= different;
        }
    }
    bytes.copy_from_slice(bytemuck::bytes_of(&words));
}

layout!(Q2_K, 80..84);

impl Quantized for Q2_K {
    const CODE_BITS: usize = 2;
    const MINIMUMS: bool = true;
    const SCALES: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| block.fields(4 + group / 4 * 8 + quad, group % 4 * 2, 2, 0))
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        block.f16(0) * block.simd.convert(block.packed(0, 4, 4 * group + 2 * part))
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        block.f16(1) * block.simd.convert(block.packed(0, 4, 4 * group + 2 * part + 1))
    }
}

layout!(
    Q3_K,
    108..110,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        group_top_bits(&mut block[..32]);
    }
);

impl Quantized for Q3_K {
    const CODE_BITS: usize = 3;
    const ZERO: u32 = 4;
    const SCALES: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| {
            block.fields(8 + group / 4 * 8 + quad, group % 4 * 2, 2, 0) | block.fields(group, quad, 1, 2)
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        let index = 2 * group + part;
        let low = block.field(24 + index / 4 % 2, index % 4 * 8 + index / 8 * 4, 4);
        let high = block.field(26, index % 4 * 8 + index / 4 * 2, 2);
        block.f16(0) * (block.simd.convert(low | high << 4) - block.simd.splat(32.0))
    }
}

/// A group's scale (`which` is 0) or minimum (1) in Q4_K and Q5_K: six bits, times the block's own.
#[inline(always)]
fn six_bit_factor<S: Simd>(block: Block<S>, group: usize, which: usize) -> S::Floats {
    let byte = group % 4 * 8;
    let factor = if group < 4 {
        block.field(which, byte, 6)
    } else {
        block.field(2, byte + 4 * which, 4) | block.field(which, byte + 6, 2) << 4
    };
    block.f16(which) * block.simd.convert(factor)
}

layout!(Q4_K, 0..4);

impl Quantized for Q4_K {
    const CODE_BITS: usize = 4;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| block.fields(3 + group / 2 * 8 + quad, group % 2 * 4, 4, 0))
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, _part: usize) -> S::Floats {
        six_bit_factor(block, group, 0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, group: usize, _part: usize) -> S::Floats {
        six_bit_factor(block, group, 1)
    }
}

layout!(
    Q5_K,
    0..4,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        group_top_bits(&mut block[16..48]);
    }
);

impl Quantized for Q5_K {
    const CODE_BITS: usize = 5;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| {
            block.fields(11 + group / 2 * 8 + quad, group % 2 * 4, 4, 0) | block.fields(3 + group, quad, 1, 4)
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, _part: usize) -> S::Floats {
        six_bit_factor(block, group, 0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, group: usize, _part: usize) -> S::Floats {
        six_bit_factor(block, group, 1)
    }
}

layout!(Q6_K, 208..210);

impl Quantized for Q6_K {
    const CODE_BITS: usize = 6;
    const ZERO: u32 = 32;
    const SCALES: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| {
            let low = block.fields(group / 4 * 16 + group % 2 * 8 + quad, group / 2 % 2 * 4, 4, 0);
            low | block.fields(32 + group / 4 * 8 + quad, group % 4 * 2, 2, 0) << 4
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        let on_top = block.word(48 + group / 2) << (24 - 8 * (group % 2 * 2 + part));
        block.f16(0) * block.simd.convert(block.simd.shift_signed(on_top, 24))
    }
}
