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

/// Takes a word for each quad of two groups, which have a nibble of each byte. Gives each group four words of its
/// own, for [`Block::nibbles`].
#[inline(always)]
fn group_nibbles(bytes: &mut [u8]) {
    for pair in bytes.as_chunks_mut::<32>().0 {
        let (first, second) = pair.split_at_mut(16);
        for (first, second) in first.iter_mut().zip(second) {
            (*first, *second) = (*first & 0x0f | *second << 4, *first >> 4 | *second & 0xf0);
        }
    }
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

layout!(
    Q4_K,
    0..4,
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        group_nibbles(&mut block[16..]);
    }
);

impl Quantized for Q4_K {
    const CODE_BITS: usize = 4;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| block.nibbles(3 + 4 * group, quad))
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
        group_nibbles(&mut block[48..]);
    }
);

impl Quantized for Q5_K {
    const CODE_BITS: usize = 5;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| block.nibbles(11 + 4 * group, quad) | block.fields(3 + group, quad, 1, 4))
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

/// The byte and the bit at which the low four bits of a value of Q6_K are stored, and likewise its high two.
#[inline(always)]
fn six_bit_places(group: usize, value: usize) -> [(usize, usize); 2] {
    [
        (group / 4 * 64 + group % 2 * 32 + value, group / 2 % 2 * 4),
        (128 + group / 4 * 32 + value, group % 4 * 2),
    ]
}

layout!(
    Q6_K,
    208..210,
    /// Gives each group 24 bytes. They hold its first 24 codes, with the last 8 in pieces above them.
    #[inline(always)]
    fn recode(block: &mut [u8]) {
        let stored: [u8; 192] = std::array::from_fn(|index| block[index]);
        for (group, bytes) in block[..192].as_chunks_mut::<24>().0.iter_mut().enumerate() {
            let codes: [u8; 32] = std::array::from_fn(|value| {
                let [low, high] = six_bit_places(group, value).map(|(byte, bit)| stored[byte] >> bit);
                low & 15 | (high & 3) << 4
            });
            for (index, byte) in bytes.iter_mut().enumerate() {
                *byte = codes[index] | codes[24 + index % 8] >> (index / 8 * 2) << 6;
            }
        }
    },
    fn restore(block: &mut [u8]) {
        let mut stored = [0; 192];
        for (group, bytes) in block[..192].as_chunks::<24>().0.iter().enumerate() {
            let top =
                |value: usize| (0..3).map(|piece| bytes[8 * piece + value % 8] >> 6 << (2 * piece)).sum();
            for value in 0..32 {
                let code = bytes.get(value).map_or_else(|| top(value), |byte| byte & 63);
                let [low, high] = six_bit_places(group, value);
                stored[low.0] |= (code & 15) << low.1;
                stored[high.0] |= code >> 4 << high.1;
            }
        }
        block[..192].copy_from_slice(&stored);
    }
);

impl Quantized for Q6_K {
    const CODE_BITS: usize = 6;
    const ZERO: u32 = 32;
    const SCALES: usize = 2;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        quads!(block, |quad| {
            let word = 6 * group + quad;
            if quad < 6 {
                block.fields(word, 0, 6, 0)
            } else {
                block.fields(word - 6, 6, 2, 0)
                    | block.fields(word - 4, 6, 2, 2)
                    | block.fields(word - 2, 6, 2, 4)
            }
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        let on_top = block.word(48 + group / 2) << (24 - 8 * (group % 2 * 2 + part));
        block.f16(0) * block.simd.convert(block.simd.shift_signed(on_top, 24))
    }
}
