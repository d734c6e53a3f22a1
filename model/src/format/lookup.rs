//! Plain decoders for the formats whose codes index a table.

use std::array::from_fn;

use super::Format;
use super::blocks::{code, each, half};
use super::pack::word;

/// What the codes of IQ4_NL and IQ4_XS stand for.
pub const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice what the E2M1 codes of MXFP4 and NVFP4 stand for.
pub const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Each entry of a codebook is the magnitudes of 8 (IQ2) or 4 (IQ3) consecutive weights.
pub const IQ2_XXS_BOOK: &[u8; 256 * 8] = include_bytes!("../../codebooks/iq2_xxs.bin");
pub const IQ2_XS_BOOK: &[u8; 512 * 8] = include_bytes!("../../codebooks/iq2_xs.bin");
pub const IQ2_S_BOOK: &[u8; 1024 * 8] = include_bytes!("../../codebooks/iq2_s.bin");
pub const IQ3_XXS_BOOK: &[u8; 256 * 4] = include_bytes!("../../codebooks/iq3_xxs.bin");
pub const IQ3_S_BOOK: &[u8; 512 * 4] = include_bytes!("../../codebooks/iq3_s.bin");

/// E4M3, which has no infinities and one NaN of each sign.
fn e4m3(byte: u8) -> f32 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let magnitude = match byte & 0x7f {
        0x7f => f32::NAN,
        0..8 => fraction / 64.0,
        _ => (1.0 + fraction) * 2f32.powi(exponent - 7),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}

pub(super) fn fp8(bytes: &[u8], values: &mut [f32]) {
    let table: [f32; 256] = from_fn(|byte| e4m3(byte as u8));
    each::<132, 128>(bytes, values, |block| {
        from_fn(|i| table[usize::from(block[4 + i])] * f32::from_bits(word(block, 0)))
    });
}

fn nibble(table: &[i8; 16], codes: &[u8], run: usize, index: usize) -> f32 {
    table[usize::from(code(codes, 4, run, index))].into()
}

pub(super) fn mxfp4(bytes: &[u8], values: &mut [f32]) {
    each::<17, 32>(bytes, values, |block| {
        let scale = 2f64.powi(i32::from(block[0]) - 128) as f32;
        from_fn(|i| scale * nibble(&FP4_VALUES, &block[1..], 16, i))
    });
}

pub(super) fn nvfp4(bytes: &[u8], values: &mut [f32]) {
    each::<76, 128>(bytes, values, |block| {
        let scales: [f32; 8] = from_fn(|group| e4m3(block[4 + group]) * 0.5 * f32::from_bits(word(block, 0)));
        from_fn(|i| scales[i / 16] * nibble(&FP4_VALUES, &block[12..], 8, i))
    });
}

pub(super) fn iq4_nl(bytes: &[u8], values: &mut [f32]) {
    each::<18, 32>(bytes, values, |block| {
        let scale = half(block);
        from_fn(|i| scale * nibble(&IQ4_VALUES, &block[2..], 16, i))
    });
}

pub(super) fn iq4_xs(bytes: &[u8], values: &mut [f32]) {
    each::<136, 256>(bytes, values, |block| {
        let scale =
            |group| f32::from(code(&block[4..], 4, 1, group) | code(&block[2..], 2, 1, group) << 4) - 32.0;
        let scales: [f32; 8] = from_fn(|group| half(block) * scale(group));
        from_fn(|i| scales[i / 32] * nibble(&IQ4_VALUES, &block[8..], 16, i))
    });
}

/// Seven stored signs, and an eighth that makes the count of negatives even.
fn with_parity(bits: u32) -> u8 {
    let seven = (bits & 0x7f) as u8;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// A format whose blocks have 256 values and start with an f16. A value is that, times a magnitude from the
/// codebook, a sign, and `(2s + 1) * unit` for its scale `s`.
pub struct Book {
    pub magnitudes: &'static [u8],
    /// The magnitudes in an entry.
    pub size: usize,
    /// How many scales a block has.
    pub scales: usize,
    pub unit: f32,
    pub open: fn(&[u8]) -> Codes,
}

/// The rest of such a block. A format with fewer entries or scales fills the first ones.
pub struct Codes {
    pub entries: [u16; 64],
    /// A bit for each value, set if it is negative.
    pub signs: [u8; 32],
    pub scales: [u8; 16],
}

impl Book {
    pub const fn of(format: Format) -> Option<Self> {
        const fn book(
            magnitudes: &'static [u8],
            sizes: [usize; 2],
            unit: f32,
            open: fn(&[u8]) -> Codes,
        ) -> Book {
            Book { magnitudes, size: sizes[0], scales: sizes[1], unit, open }
        }
        Some(match format {
            Format::IQ2_XXS => book(IQ2_XXS_BOOK, [8, 8], 0.125, iq2_xxs),
            Format::IQ2_XS => book(IQ2_XS_BOOK, [8, 16], 0.125, iq2_xs),
            Format::IQ2_S => book(IQ2_S_BOOK, [8, 16], 0.125, iq2_s),
            Format::IQ3_XXS => book(IQ3_XXS_BOOK, [4, 8], 0.25, iq3_xxs),
            Format::IQ3_S => book(IQ3_S_BOOK, [4, 8], 1.0, iq3_s),
            _ => return None,
        })
    }

    /// The bits of an entry's index above its low byte.
    pub const fn high_bits(&self) -> usize {
        (self.magnitudes.len() / self.size).ilog2() as usize - 8
    }

    /// The bytes of a block on a device, where every sign has a bit. That is up to 6% more than in a file.
    pub const fn held_bytes(&self) -> usize {
        2 + (8 + self.high_bits()) * 32 / self.size + 32 + self.scales / 2
    }
}

#[inline(always)]
pub(super) fn from_book(format: Format, bytes: &[u8], values: &mut [f32]) {
    let Book { magnitudes, size, scales, unit, open } = Book::of(format).expect("it has a codebook");
    for (block, values) in bytes.chunks_exact(format.block_bytes()).zip(values.as_chunks_mut().0) {
        let codes = open(block);
        let factors = codes.scales.map(|scale| half(block) * f32::from(2 * scale + 1) * unit);
        *values = from_fn::<_, 256, _>(|i| {
            let magnitude = magnitudes[usize::from(codes.entries[i / size]) * size + i % size];
            let value = factors[i * scales / 256] * f32::from(magnitude);
            if codes.signs[i / 8] >> (i % 8) & 1 == 0 { value } else { -value }
        });
    }
}

/// `count` items, and then zeros.
fn first<T: Default, const ROOM: usize>(count: usize, item: impl Fn(usize) -> T) -> [T; ROOM] {
    from_fn(|i| if i < count { item(i) } else { T::default() })
}

/// From a word for each 32 values, with four runs of 7 signs and then the scale.
fn with_sign_words(entries: [u16; 64], word: impl Fn(usize) -> u32) -> Codes {
    let signs = from_fn(|i| with_parity(word(i / 4) >> (i % 4 * 7)));
    Codes { entries, signs, scales: first(8, |i| (word(i) >> 28) as u8) }
}

fn iq2_xxs(block: &[u8]) -> Codes {
    with_sign_words(first(32, |i| block[2 + i / 4 * 8 + i % 4].into()), |i| word(&block[6..], 2 * i))
}

fn iq2_xs(block: &[u8]) -> Codes {
    let short = |i: usize| u16::from_le_bytes([block[2 + 2 * i], block[3 + 2 * i]]);
    Codes {
        entries: first(32, |i| short(i) & 511),
        signs: from_fn(|i| with_parity((short(i) >> 9).into())),
        scales: from_fn(|i| code(&block[66..], 4, 1, i)),
    }
}

fn iq2_s(block: &[u8]) -> Codes {
    Codes {
        entries: first(32, |i| u16::from_le_bytes([block[2 + i], code(&block[66..], 2, 1, i)])),
        signs: from_fn(|i| block[34 + i]),
        scales: from_fn(|i| code(&block[74..], 4, 1, i)),
    }
}

fn iq3_xxs(block: &[u8]) -> Codes {
    with_sign_words(from_fn(|i| block[2 + i].into()), |i| word(&block[66..], i))
}

fn iq3_s(block: &[u8]) -> Codes {
    Codes {
        entries: from_fn(|i| u16::from_le_bytes([block[2 + i], code(&block[66..], 1, 1, i)])),
        signs: from_fn(|i| block[74 + i]),
        scales: first(8, |i| code(&block[106..], 4, 1, i)),
    }
}
