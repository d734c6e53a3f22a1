//! The lookup tables, and the blocks that index a codebook, as `device/codebook_formats.cuh` reads them.

use std::array::from_fn;

use half::f16;
use tandem_model::Format;
use tandem_model::lookup::{self, Book};

/// The magnitudes of the codebooks whose entries have 8.
const IQ2_MAGNITUDES: [u8; 3] = [8, 25, 43];
/// Where the signs of 8 values go in a word, if an entry has 8 magnitudes and if it has 4.
const SIGN_BITS: [[u32; 8]; 2] = [[2, 6, 10, 14, 18, 22, 26, 30], [15, 31, 10, 26, 13, 29, 8, 24]];

/// The sizes of a recoded block's fields.
pub(super) fn fields(book: &Book) -> Vec<usize> {
    let entries = 256 / book.size;
    vec![2, entries, 32, entries * book.high_bits() / 8, book.scales / 2]
}

/// What a book of entries with 4 magnitudes is divided by, so that each has 5 bits.
fn divisor(book: &Book) -> u8 {
    book.magnitudes.iter().max().map_or(1, |largest| largest / 32 + 1)
}

/// An entry as one word.
fn entry_word(magnitudes: &[u8], divisor: u8) -> u32 {
    let field = |(index, &magnitude): (usize, &u8)| match magnitudes.len() {
        4 => u32::from(magnitude / divisor) << [5, 21, 0, 16][index],
        _ => (IQ2_MAGNITUDES.binary_search(&magnitude).expect("there are no others") as u32) << (4 * index),
    };
    magnitudes.iter().enumerate().map(field).sum()
}

/// The text of `tables.cuh`.
pub(super) fn header() -> String {
    fn list(words: impl Iterator<Item = u32>) -> String {
        words.map(|word| format!("{word}u,")).collect()
    }
    let [a, b, c] = IQ2_MAGNITUDES.map(u8::cast_signed);
    let tables: [(_, &[i8]); _] =
        [("IQ4", &lookup::IQ4_VALUES), ("FP4", &lookup::FP4_VALUES), ("IQ2", &[a, b, c, 0, -a, -b, -c, 0])];
    let tables = tables.map(|(name, values)| {
        let word = |four: &[i8; 4]| u32::from_le_bytes(four.map(|value| value.cast_unsigned() ^ 128));
        format!("#define {name}_VALUES (uint4{{{}}})\n", list(values.as_chunks().0.iter().map(word)))
    });
    let books = Format::ALL.iter().filter_map(|&format| {
        let book = Book::of(format)?;
        let divisor = divisor(&book);
        let words = list(book.magnitudes.chunks(book.size).map(|entry| entry_word(entry, divisor)));
        Some(format!("static __device__ const u32 {format}_BOOK[] = {{{words}}};\n"))
    });
    tables.into_iter().chain(books).collect()
}

/// Recodes the blocks of one segment.
pub(super) struct Recoder {
    book: Book,
    /// A power of two by which each block's f16 is multiplied.
    raise: f32,
    /// For each byte of signs.
    spread: [u32; 256],
}

/// The largest finite f16 of these blocks.
pub(super) fn largest_scale(format: Format, blocks: &[u8]) -> f32 {
    let scale = |block: &[u8]| f16::from_le_bytes([block[0], block[1]]).to_f32().abs();
    blocks.chunks(format.block_bytes()).map(scale).filter(|scale| scale.is_finite()).fold(0.0, f32::max)
}

impl Recoder {
    /// `largest` is the [`largest_scale`] of all the blocks. It is raised to just under 2,048, which the
    /// largest multiplier, 31, leaves finite.
    pub fn new(book: Book, largest: f32) -> Self {
        let exponent = (largest.max(f16::MIN_POSITIVE_SUBNORMAL.to_f32()).to_bits() >> 23) as i32 - 127;
        let bits = SIGN_BITS[usize::from(book.size == 4)];
        let spread = from_fn(|signs| (0..8).map(|value| (signs as u32 >> value & 1) << bits[value]).sum());
        Self { book, raise: 2f32.powi(10 - exponent), spread }
    }

    /// What the device's values must be multiplied by. A subnormal counts in steps of 2^-24.
    pub fn unit(&self) -> f32 {
        let step = if self.book.size == 4 { f32::from(divisor(&self.book)) / 32.0 } else { 1.0 };
        self.book.unit * step * 2f32.powi(24) / self.raise
    }

    pub fn recode(&self, stored: &[u8], held: &mut [u8]) {
        let (book, codes) = (&self.book, (self.book.open)(stored));
        let (entries, high_bits) = (256 / book.size, book.high_bits());
        let scale = f16::from_f32(f16::from_le_bytes([stored[0], stored[1]]).to_f32() * self.raise);
        held.fill(0);
        held[..2].copy_from_slice(&scale.to_le_bytes());
        let (lows, rest) = held[2..].split_at_mut(entries);
        let (signs, rest) = rest.split_at_mut(32);
        let (highs, scales) = rest.split_at_mut(entries * high_bits / 8);

        // Each quarter's high bits and scales lie a few bits above the last quarter's.
        for (quarter, (lows, entries)) in
            lows.chunks_mut(entries / 4).zip(codes.entries.chunks(entries / 4)).enumerate()
        {
            for (index, (low, &entry)) in lows.iter_mut().zip(entries).enumerate() {
                let ([low_byte, high], bit) = (entry.to_le_bytes(), index / 4 * high_bits);
                *low = low_byte;
                if high_bits > 0 {
                    highs[bit / 2 * 4 + index % 4] |= high << (2 * quarter + bit % 2);
                }
            }
            for (index, scale) in
                codes.scales[quarter * book.scales / 4..][..book.scales / 4].iter().enumerate()
            {
                scales[2 * index + quarter / 2] |= scale << (quarter % 2 * 4);
            }
        }
        let turn = if book.size == 4 { 4 } else { 1 };
        for (word, bytes) in signs.as_chunks_mut().0.iter_mut().zip(codes.signs.chunks(4)) {
            let spread = |(run, &byte): (u32, &u8)| self.spread[usize::from(byte)].rotate_right(turn * run);
            *word = (0..).zip(bytes).map(spread).sum::<u32>().to_le_bytes();
        }
    }
}
