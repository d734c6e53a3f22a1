//! The formats whose magnitudes come from a codebook, 4 or 8 at a time, with the signs apart.
//!
//! All five are recoded to one layout, so that they share a routine: the f16, the low byte of each index, the
//! indices' high bits, a word of signs for each group, and 4-bit scales. Indices are paired in the two halves
//! of a word. A codebook has few distinct magnitudes, so an entry shrinks to 16 bits of their ranks, and a
//! byte shuffle turns a rank and a sign into a code.

use std::ops::Range;

use tandem_model::Format;
use tandem_model::lookup::{IQ2_S_BOOK, IQ2_XS_BOOK, IQ2_XXS_BOOK, IQ3_S_BOOK, IQ3_XXS_BOOK};

use super::{Block, Codes, GROUP, Layout, QUADS, Quantized, Simd, spread_bits, unsigned};
use crate::cpu::simd::Table;

const VALUES: usize = 256;
const GROUPS: usize = VALUES / GROUP;
/// Of a byte that indexes the codes. The rank is below it.
const SIGN_BIT: usize = 3;

pub trait Book {
    const STORED_AS: Format;
    const BOOK: &[u8];
    /// The magnitudes in an entry.
    const SIZE: usize;
    /// How many scales a group has.
    const PARTS: usize;
    /// A stored scale `s` stands for `(2s + 1) * UNIT`.
    const UNIT: f32;

    fn index(stored: &[u8], entry: usize) -> usize;
    /// Of the values `8 * run..8 * run + 8`.
    fn signs(stored: &[u8], run: usize) -> u8;
    /// Scales are counted through the parts of all groups.
    fn scale(stored: &[u8], index: usize) -> u8;

    const MAGNITUDES: [u8; 1 << SIGN_BIT] = magnitudes(Self::BOOK);
    const TABLE: &Table = &ranks(Self::BOOK, Self::SIZE);
    /// The bits of an index above its low byte.
    const HIGH_BITS: usize = (Self::BOOK.len() / Self::SIZE).ilog2() as usize - 8;
    /// The words at which the high bits, the signs and the scales start.
    const STARTS: [usize; 3] = {
        let entries = VALUES / Self::SIZE;
        let signs = entries * (8 + Self::HIGH_BITS) / 32;
        [entries / 4, signs, signs + GROUPS]
    };
}

/// A codebook's distinct magnitudes, from the largest down.
const fn magnitudes(book: &[u8]) -> [u8; 1 << SIGN_BIT] {
    let (mut present, mut index) = (0u128, 0);
    while index < book.len() {
        (present, index) = (present | 1 << book[index], index + 1);
    }
    let (mut magnitudes, mut rank) = ([0; _], 0);
    while present != 0 {
        magnitudes[rank] = present.ilog2() as u8;
        (present, rank) = (present ^ 1 << magnitudes[rank], rank + 1);
    }
    magnitudes
}

/// Each entry's ranks, placed so that `entry | entry << 12` has a quad's in the low nibbles of its bytes. A
/// second quad's ranks are two bits above the first's.
const fn ranks(book: &[u8], size: usize) -> Table {
    let (magnitudes, mut table, mut index) = (magnitudes(book), [0; _], 0);
    while index < book.len() {
        let mut rank = 0;
        while magnitudes[rank] != book[index] {
            rank += 1;
        }
        table[index / size] |= (rank as u16) << ([0, 8, 4, 12][index % 4] + index % size / 4 * 2);
        index += 1;
    }
    Table(table)
}

const fn signed(magnitudes: [u8; 1 << SIGN_BIT]) -> [i8; 16] {
    let (mut values, mut rank) = ([0; 16], 0);
    while rank < magnitudes.len() {
        values[rank] = magnitudes[rank].cast_signed();
        values[rank | 1 << SIGN_BIT] = -values[rank];
        rank += 1;
    }
    values
}

impl<B: Book> Layout for B {
    const FORMAT: Format = B::STORED_AS;
    const BYTES: usize = 2 + 4 * (B::STARTS[2] + B::PARTS);
    const SHORTS: Range<usize> = 0..2;

    #[inline(always)]
    fn recode(block: &mut [u8]) {
        let ([high, signs, scales], mut words) = (B::STARTS, [0u32; 32]);
        for entry in 0..VALUES / B::SIZE {
            let (index, pair, side) = (B::index(block, entry) as u32, entry / 2, entry % 2 * 16);
            words[pair / 2] |= (index & 0xff) << (side + pair % 2 * 8);
            words[high + pair * B::HIGH_BITS / 16] |= index >> 8 << (side + pair * B::HIGH_BITS % 16);
        }
        for index in 0..GROUPS * B::PARTS {
            words[scales + index / 8] |= u32::from(B::scale(block, index)) << (index % 8 * 4);
        }
        for group in 0..GROUPS {
            let mut word: [u8; 4] = std::array::from_fn(|run| B::signs(block, 4 * group + run));
            spread_bits(&mut word);
            words[signs + group] = u32::from_le_bytes(word);
        }
        block[2..].copy_from_slice(&bytemuck::cast_slice(&words)[..Self::BYTES - 2]);
    }
}

/// The table's entries for a pair of indices.
#[inline(always)]
fn entries<S: Simd, B: Book>(block: Block<S>, pair: usize) -> S::Words {
    let (simd, bit) = (block.simd, pair * B::HIGH_BITS);
    let mut indices = block.word(pair / 2) >> (pair % 2 * 8) & simd.splat_word(0x00ff_00ff);
    if B::HIGH_BITS > 0 {
        let mask = simd.splat_word(0x0100_0100 * ((1 << B::HIGH_BITS) - 1));
        indices = indices | block.word(B::STARTS[0] + bit / 16) >> (bit % 16) << 8 & mask;
    }
    simd.look_up(B::TABLE, 8 + B::HIGH_BITS, indices)
}

impl<B: Book> Quantized for B {
    const CODE_BITS: usize = B::MAGNITUDES[0].ilog2() as usize + 2;
    const ZERO: u32 = 1 << (Self::CODE_BITS - 1);
    const SCALES: usize = B::PARTS;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        let (simd, table) = (block.simd, const { &unsigned(signed(B::MAGNITUDES), Self::ZERO) });
        let (quads, mut pairs) = (B::SIZE / 4, [simd.splat_word(0); QUADS / 2]);
        for (index, pair) in pairs[..QUADS / 2 / quads].iter_mut().enumerate() {
            *pair = entries::<S, B>(block, group * (QUADS / 2 / quads) + index);
        }
        let mask = simd.splat_word(if quads == 1 { 0x0707_0707 } else { 0x0303_0303 });
        quads!(block, |quad| {
            let entry = pairs[quad / quads / 2] >> (quad / quads % 2 * 16) & simd.splat_word(0xffff);
            let ranks = (entry | entry << 12) >> (quad % quads * 2) & mask;
            simd.shuffle(table, ranks | block.spread_bit(B::STARTS[1] + group, quad, SIGN_BIT))
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        let (simd, stored) = (block.simd, block.packed(B::STARTS[2], 4, group * B::PARTS + part));
        block.f16(0) * simd.fma(simd.convert(stored), simd.splat(2.0 * B::UNIT), simd.splat(B::UNIT))
    }
}

/// The `count` bits from bit `first` on.
#[inline(always)]
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let covering = bytes[first / 8..(first + count).div_ceil(8)].iter().rev();
    covering.fold(0, |bits, &byte| bits << 8 | usize::from(byte)) >> (first % 8) & ((1 << count) - 1)
}

/// Seven signs from bit `first` on, and an eighth that makes the count of negatives even.
#[inline(always)]
fn even_signs(bytes: &[u8], first: usize) -> u8 {
    let seven = bits(bytes, first, 7) as u8;
    seven | (seven.count_ones() as u8) << 7
}

/// Declares a format, with the way to find each thing in its stored block.
macro_rules! book {
    ($name:ident, $book:expr, size $size:literal, parts $parts:literal, unit $unit:literal,
        |$stored:ident, $i:ident| index $index:expr, signs $signs:expr, scale $scale:expr) => {
        #[allow(non_camel_case_types, reason = "it is the format's name")]
        pub struct $name;

        impl Book for $name {
            const STORED_AS: Format = Format::$name;
            const BOOK: &[u8] = $book;
            const SIZE: usize = $size;
            const PARTS: usize = $parts;
            const UNIT: f32 = $unit;

            #[inline(always)]
            fn index($stored: &[u8], $i: usize) -> usize {
                $index
            }

            #[inline(always)]
            fn signs($stored: &[u8], $i: usize) -> u8 {
                $signs
            }

            #[inline(always)]
            fn scale($stored: &[u8], $i: usize) -> u8 {
                $scale as u8
            }
        }
    };
}

book!(IQ2_XXS, IQ2_XXS_BOOK, size 8, parts 1, unit 0.125, |stored, i|
    index stored[2 + i / 4 * 8 + i % 4].into(),
    signs even_signs(&stored[6 + i / 4 * 8..], i % 4 * 7),
    scale bits(&stored[6 + i * 8..], 28, 4));

book!(IQ2_XS, IQ2_XS_BOOK, size 8, parts 2, unit 0.125, |stored, i|
    index bits(&stored[2 + 2 * i..], 0, 9),
    signs even_signs(&stored[2 + 2 * i..], 9),
    scale bits(&stored[66..], 4 * i, 4));

book!(IQ2_S, IQ2_S_BOOK, size 8, parts 2, unit 0.125, |stored, i|
    index usize::from(stored[2 + i]) | bits(&stored[66..], 2 * i, 2) << 8,
    signs stored[34 + i],
    scale bits(&stored[74..], 4 * i, 4));

book!(IQ3_XXS, IQ3_XXS_BOOK, size 4, parts 1, unit 0.25, |stored, i|
    index stored[2 + i].into(),
    signs even_signs(&stored[66 + i / 4 * 4..], i % 4 * 7),
    scale bits(&stored[66 + i * 4..], 28, 4));

book!(IQ3_S, IQ3_S_BOOK, size 4, parts 1, unit 1.0, |stored, i|
    index usize::from(stored[2 + i]) | bits(&stored[66..], i, 1) << 8,
    signs stored[74 + i],
    scale bits(&stored[106..], 4 * i, 4));
