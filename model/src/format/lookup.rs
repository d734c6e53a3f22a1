//! Plain decoders for the formats whose codes index a table.

use std::array::from_fn;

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

/// A block in which each 8 weights have a byte of signs, and each `SIZE` a codebook entry. `scale` gives an
/// `s` for each 16, whose weights are then multiplied by `(2s + 1) * unit` and by the block's f16.
fn from_book<const SIZE: usize>(
    block: &[u8],
    book: &[u8],
    unit: f32,
    entry: impl Fn(usize) -> usize,
    signs: impl Fn(usize) -> u8,
    scale: impl Fn(usize) -> u8,
) -> [f32; 256] {
    let scales: [f32; 16] = from_fn(|group| half(block) * f32::from(2 * scale(group) + 1) * unit);
    from_fn(|i| {
        let magnitude = scales[i / 16] * f32::from(book[entry(i / SIZE) * SIZE + i % SIZE]);
        if signs(i / 8) >> (i % 8) & 1 == 0 { magnitude } else { -magnitude }
    })
}

pub(super) fn iq2_xxs(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 66]| {
        let extra = |group: usize| word(&block[6 + 8 * group..], 0);
        let entry = |i: usize| block[2 + i / 4 * 8 + i % 4].into();
        from_book::<8>(
            block,
            IQ2_XXS_BOOK,
            0.125,
            entry,
            |i| with_parity(extra(i / 4) >> (i % 4 * 7)),
            |i| (extra(i / 2) >> 28) as u8,
        )
    });
}

pub(super) fn iq2_xs(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 74]| {
        let short = |i: usize| word(&block[2 + 2 * i..], 0) & 0xffff;
        let entry = |i| short(i) as usize & 511;
        from_book::<8>(
            block,
            IQ2_XS_BOOK,
            0.125,
            entry,
            |i| with_parity(short(i) >> 9),
            |i| code(&block[66..], 4, 1, i),
        )
    });
}

pub(super) fn iq2_s(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 82]| {
        let entry = |i: usize| usize::from(block[2 + i]) | usize::from(code(&block[66..], 2, 1, i)) << 8;
        from_book::<8>(block, IQ2_S_BOOK, 0.125, entry, |i| block[34 + i], |i| code(&block[74..], 4, 1, i))
    });
}

pub(super) fn iq3_xxs(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 98]| {
        let extra = |group: usize| word(&block[66 + 4 * group..], 0);
        let entry = |i: usize| block[2 + i].into();
        from_book::<4>(
            block,
            IQ3_XXS_BOOK,
            0.25,
            entry,
            |i| with_parity(extra(i / 4) >> (i % 4 * 7)),
            |i| (extra(i / 2) >> 28) as u8,
        )
    });
}

pub(super) fn iq3_s(bytes: &[u8], values: &mut [f32]) {
    each(bytes, values, |block: &[u8; 110]| {
        let entry = |i: usize| usize::from(block[2 + i]) | usize::from(code(&block[66..], 1, 1, i)) << 8;
        from_book::<4>(block, IQ3_S_BOOK, 1.0, entry, |i| block[74 + i], |i| code(&block[106..], 4, 1, i / 2))
    });
}
