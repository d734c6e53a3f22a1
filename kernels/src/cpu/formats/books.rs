//! The formats whose magnitudes come from a codebook, 4 or 8 at a time, with the signs apart.
//!
//! All five are recoded to one layout, so that they share a routine: the f16, the low byte of each index, the
//! indices' high bits, a word of signs for each group, and 4-bit scales. Indices are paired in the two halves
//! of a word. A codebook has few distinct magnitudes, so an entry shrinks to 16 bits of their ranks, and a
//! byte shuffle turns a rank and a sign into a code.

use std::ops::Range;

use tandem_model::{Format, lookup};

use super::{Block, Codes, GROUP, Layout, Line, QUADS, Quantized, Simd, spread_bits, unsigned};
use crate::cpu::simd::Table;

const VALUES: usize = 256;
const GROUPS: usize = VALUES / GROUP;
/// Of a byte that indexes the codes. The rank is below it.
const SIGN_BIT: usize = 3;

pub trait Book {
    const STORED_AS: Format;
    /// Of eight signs, those that are stored. An eighth makes the count of negatives even.
    const SIGNS: usize;

    /// The bits after a stored block's f16 at which an index's low byte and its high bits start.
    fn index(entry: usize) -> [usize; 2];
    /// Likewise the signs of the values `8 * run..8 * run + 8`.
    fn signs(run: usize) -> usize;
    /// Likewise a scale. Scales are counted through the parts of all groups.
    fn scale(index: usize) -> usize;

    const FIELDS: lookup::Book = lookup::Book::of(Self::STORED_AS).expect("it has a codebook");
    /// The magnitudes in an entry.
    const SIZE: usize = Self::FIELDS.size;
    /// How many scales a group has.
    const PARTS: usize = Self::FIELDS.scales / GROUPS;
    const MAGNITUDES: [u8; 1 << SIGN_BIT] = magnitudes(Self::FIELDS.magnitudes);
    const TABLE: &Table = &ranks(Self::FIELDS.magnitudes, Self::SIZE);
    /// The bits of an index above its low byte.
    const HIGH_BITS: usize = Self::FIELDS.high_bits();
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

/// Gives each field's first bit in a stored block and in the recoded words, and its length.
#[inline(always)]
fn each_field<B: Book>(mut visit: impl FnMut(usize, usize, usize)) {
    let [high, signs, scales] = B::STARTS.map(|word| 32 * word);
    for entry in 0..VALUES / B::SIZE {
        let (stored, pair, side) = (B::index(entry), entry / 2, entry % 2 * 16);
        visit(stored[0], pair / 2 * 32 + side + pair % 2 * 8, 8);
        if B::HIGH_BITS > 0 {
            let bit = pair * B::HIGH_BITS;
            visit(stored[1], high + bit / 16 * 32 + side + bit % 16, B::HIGH_BITS);
        }
    }
    (0..VALUES / 8).for_each(|run| visit(B::signs(run), signs + 8 * run, B::SIGNS));
    (0..GROUPS * B::PARTS).for_each(|index| visit(B::scale(index), scales + 4 * index, 4));
}

/// Sets up to eight bits of `target`, which are zero, from `source`. Both have a byte to spare.
#[inline(always)]
fn copy_bits(source: &[u8], from: usize, target: &mut [u8], to: usize, count: usize) {
    let bits =
        u16::from_le_bytes([source[from / 8], source[from / 8 + 1]]) >> (from % 8) & ((1 << count) - 1);
    let [low, high] = (bits << (to % 8)).to_le_bytes();
    target[to / 8] |= low;
    target[to / 8 + 1] |= high;
}

/// The bytes after a block's f16, and as many zeros, each with room to spare.
#[inline(always)]
fn with_room(block: &[u8]) -> [[u8; 128]; 2] {
    let mut source = [0; 128];
    source[..block.len() - 2].copy_from_slice(&block[2..]);
    [source, [0; 128]]
}

impl<B: Book> Layout for B {
    const FORMAT: Format = B::STORED_AS;
    const BYTES: usize = B::FIELDS.held_bytes();
    const SHORTS: Range<usize> = 0..2;

    #[inline(always)]
    fn recode(block: &mut [u8]) {
        let [stored, mut words] = with_room(block);
        each_field::<B>(|from, to, count| copy_bits(&stored, from, &mut words, to, count));
        for signs in words[4 * B::STARTS[1]..4 * B::STARTS[2]].as_chunks_mut::<4>().0 {
            signs.iter_mut().filter(|_| B::SIGNS == 7).for_each(|run| *run |= (run.count_ones() as u8) << 7);
            spread_bits(signs);
        }
        block[2..].copy_from_slice(&words[..Self::BYTES - 2]);
    }

    fn restore(block: &mut [u8]) {
        let [mut words, mut stored] = with_room(block);
        words[4 * B::STARTS[1]..4 * B::STARTS[2]]
            .as_chunks_mut::<4>()
            .0
            .iter_mut()
            .for_each(|bytes| spread_bits(bytes));
        each_field::<B>(|to, from, count| copy_bits(&words, from, &mut stored, to, count));
        block[2..].copy_from_slice(&stored[..Self::BYTES - 2]);
    }
}

impl<B: Book> Quantized for B {
    const CODE_BITS: usize = B::MAGNITUDES[0].ilog2() as usize + 2;
    const ZERO: u32 = 1 << (Self::CODE_BITS - 1);
    const SCALES: usize = B::PARTS;

    /// A line holds a pair of entries.
    #[inline(always)]
    fn look_up<S: Simd>(block: Block<S>, entries: &mut [Line]) {
        let (simd, pairs) = (block.simd, &mut entries[..VALUES / B::SIZE / 2]);
        for (run, lines) in pairs.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            super::unrolled!(S, line in ..8 => {
                let pair = 8 * run + line;
                let mut indices = block.word(pair / 2) >> (line % 2 * 8) & simd.splat_word(0x00ff_00ff);
                if B::HIGH_BITS > 0 {
                    let (bit, mask) = (pair * B::HIGH_BITS, simd.splat_word(0x0100_0100 * ((1 << B::HIGH_BITS) - 1)));
                    indices = indices | block.word(B::STARTS[0] + bit / 16) >> (bit % 16) << 8 & mask;
                }
                lines[line] = simd.word_lanes(indices);
            });
        }
        simd.look_up(B::TABLE, 8 + B::HIGH_BITS, pairs);
    }

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S> {
        let (simd, table) = (block.simd, const { &unsigned(signed(B::MAGNITUDES), Self::ZERO) });
        let quads = B::SIZE / 4;
        let pairs = &block.entries[group * (QUADS / 2 / quads)..][..QUADS / 2 / quads];
        let mask = simd.splat_word(if quads == 1 { 0x0707_0707 } else { 0x0303_0303 });
        quads!(block, |quad| {
            let entry =
                simd.words(&pairs[quad / quads / 2]) >> (quad / quads % 2 * 16) & simd.splat_word(0xffff);
            let ranks = (entry | entry << 12) >> (quad % quads * 2) & mask;
            simd.shuffle(table, ranks | block.spread_bit(B::STARTS[1] + group, quad, SIGN_BIT))
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        let (simd, stored) = (block.simd, block.packed(B::STARTS[2], 4, group * B::PARTS + part));
        block.f16(0)
            * simd.fma(simd.convert(stored), simd.splat(2.0 * B::FIELDS.unit), simd.splat(B::FIELDS.unit))
    }
}

/// Declares a format, with the place of each thing in its stored block.
macro_rules! book {
    ($name:ident, |$i:ident| index $index:expr, $count:literal signs $signs:expr, scale $scale:expr) => {
        #[allow(non_camel_case_types, reason = "it is the format's name")]
        pub struct $name;

        impl Book for $name {
            const STORED_AS: Format = Format::$name;
            const SIGNS: usize = $count;

            #[inline(always)]
            fn index($i: usize) -> [usize; 2] {
                $index
            }

            #[inline(always)]
            fn signs($i: usize) -> usize {
                $signs
            }

            #[inline(always)]
            fn scale($i: usize) -> usize {
                $scale
            }
        }
    };
}

book!(IQ2_XXS, |i| index [i / 4 * 64 + i % 4 * 8, 0], 7 signs i / 4 * 64 + 32 + i % 4 * 7, scale 64 * i + 60);

book!(IQ2_XS, |i| index [16 * i, 16 * i + 8], 7 signs 16 * i + 9, scale 512 + 4 * i);

book!(IQ2_S, |i| index [8 * i, 512 + 2 * i], 8 signs 256 + 8 * i, scale 576 + 4 * i);

book!(IQ3_XXS, |i| index [8 * i, 0], 7 signs 512 + i / 4 * 32 + i % 4 * 7, scale 512 + 32 * i + 28);

book!(IQ3_S, |i| index [8 * i, 512 + i], 8 signs 576 + 8 * i, scale 832 + 4 * i);
