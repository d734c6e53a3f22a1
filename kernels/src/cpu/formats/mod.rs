//! One routine for each weight format, which the shared matrix kernels call.
//!
//! A panel keeps a block of each of its rows transposed: first one line for each 16-bit field, then two lines
//! for each remaining 32-bit word. So a routine reads like the scalar decoder, with a row in every lane.

use std::ops::Range;

use tandem_model::Format;

use super::simd::{LANES, Line, Simd, unrolled};

/// The values that share one activation scale.
pub const GROUP: usize = 32;
/// The words that hold a group as bytes.
pub const QUADS: usize = GROUP / 4;

/// The codes of a group's values, a byte each.
pub type Codes<S> = [<S as Simd>::Words; QUADS];

/// How a format's blocks are transposed into a panel.
pub trait Layout {
    const FORMAT: Format;
    /// The size of a block once it is recoded.
    const BYTES: usize = stored_bytes(Self::FORMAT);
    /// The bytes of that block that are read 16 bits at a time. The others must make up whole words.
    const SHORTS: Range<usize>;
    /// The lines that hold one block of each of a panel's rows.
    const LINES: usize = {
        assert!(10 * Self::BYTES <= 11 * stored_bytes(Self::FORMAT), "the planner allows for a tenth more");
        Self::BYTES * 2 * LANES / size_of::<Line>()
    };

    /// Turns a stored block, which is at the front, into one that is quicker to read and has the same values.
    #[inline(always)]
    fn recode(_block: &mut [u8]) {}

    /// Undoes [`Layout::recode`], for plain code. Most recodings undo themselves.
    fn restore(block: &mut [u8]) {
        Self::recode(block);
    }
}

pub const fn stored_bytes(format: Format) -> usize {
    let (fields, mut index, mut bytes) = (format.fields(), 0, 0);
    while index < fields.len() {
        (bytes, index) = (bytes + fields[index], index + 1);
    }
    bytes
}

/// A format whose weights are `scale * (code - ZERO) - minimum`.
pub trait Quantized: Layout {
    /// Codes are below 2 to this power.
    const CODE_BITS: usize;
    const ZERO: u32 = 0;
    const MINIMUMS: bool = false;
    /// How many scales a group has: one, or one for each 16 values.
    const SCALES: usize = 1;

    /// Finds the codebook's entries for a whole block, which [`Quantized::codes`] then has at hand.
    #[inline(always)]
    fn look_up<S: Simd>(_block: Block<S>, _entries: &mut [Line]) {}

    fn codes<S: Simd>(block: Block<S>, group: usize) -> Codes<S>;

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.simd.splat(0.0)
    }
}

/// A format that is multiplied as `f32`.
pub trait Float: Layout {
    fn value<S: Simd>(block: Block<S>, column: usize) -> S::Floats;
}

/// The same block of 16 rows, which are one half of a panel.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    simd: S,
    shorts: &'a [Line],
    words: &'a [Line],
    half: usize,
    entries: &'a [Line],
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    pub fn new<L: Layout>(simd: S, lines: &'a [Line], half: usize) -> Self {
        let (shorts, words) = lines.split_at(L::SHORTS.len() / 2);
        Self { simd, shorts, words, half, entries: &[] }
    }

    #[inline(always)]
    fn short(self, index: usize) -> &'a [u16; LANES] {
        &bytemuck::cast_ref::<Line, [[u16; LANES]; 2]>(&self.shorts[index])[self.half]
    }

    #[inline(always)]
    fn f16(self, index: usize) -> S::Floats {
        self.simd.widen_f16(self.short(index))
    }

    #[inline(always)]
    fn bf16(self, index: usize) -> S::Floats {
        self.simd.widen_bf16(self.short(index))
    }

    /// A byte of the 16-bit fields as E4M3, over 256: that is the f16 with the same sign, exponent and fraction.
    #[inline(always)]
    fn e4m3(self, byte: usize) -> S::Floats {
        let (simd, on_top) = (self.simd, self.simd.words(&self.shorts[byte / 2]) << (8 - byte % 2 * 8));
        let halves = on_top & simd.splat_word(0x8000_8000) | on_top >> 1 & simd.splat_word(0x3f80_3f80);
        simd.widen_f16(&bytemuck::cast::<Line, [[u16; LANES]; 2]>(simd.word_lanes(halves))[self.half])
    }

    /// Words are counted as if the 16-bit fields were not in the block.
    #[inline(always)]
    fn word(self, index: usize) -> S::Words {
        self.simd.words(&self.words[2 * index + self.half])
    }

    /// The given bits of a word, as a number.
    #[inline(always)]
    fn field(self, word: usize, first: usize, bits: usize) -> S::Words {
        self.word(word) >> first & self.simd.splat_word((1 << bits) - 1)
    }

    /// One of the numbers of `bits` bits that fill the words from `first` on.
    #[inline(always)]
    fn packed(self, first: usize, bits: usize, index: usize) -> S::Words {
        self.field(first + index * bits / 32, index * bits % 32, bits)
    }

    /// From each byte of a word, `bits` bits that start at bit `from`, moved to start at bit `to`.
    #[inline(always)]
    fn fields(self, word: usize, from: usize, bits: usize, to: usize) -> S::Words {
        let word = self.word(word);
        let moved = if from >= to { word >> (from - to) } else { word << (to - from) };
        moved & self.simd.splat_word(0x0101_0101 * (((1 << bits) - 1) << to))
    }

    /// From four words, whose low nibbles hold a group's first half and whose high nibbles hold the rest.
    #[inline(always)]
    fn nibbles(self, first: usize, quad: usize) -> S::Words {
        self.fields(first + quad % 4, quad / 4 * 4, 4, 0)
    }

    /// A quad's bits from a word that went through [`spread_bits`], each at bit `to` of its byte.
    #[inline(always)]
    fn spread_bit(self, word: usize, quad: usize, to: usize) -> S::Words {
        self.fields(word, quad % 2 * 4 + quad / 2, 1, to)
    }
}

/// Takes a word with a bit for each value of a group. Swaps the top two bits of each bit's index with the
/// bottom two, so that each of a quad's bits lies in its own byte.
#[inline(always)]
fn spread_bits(word: &mut [u8]) {
    let mut bits: u32 = bytemuck::pod_read_unaligned(word);
    for (distance, lower) in [(7, 0x00aa_00aa), (14, 0x0000_cccc)] {
        let different = (bits ^ bits >> distance) & lower;
        bits ^= different | different << distance;
    }
    word.copy_from_slice(&bits.to_le_bytes());
}

/// Takes an f32 scale and the E4M3 bytes that it multiplies. The scale takes on `factor`, and what
/// [`Block::e4m3`] leaves out: the factor of 256, and NaN.
#[inline(always)]
fn scale_for_e4m3(block: &mut [u8], factor: f32) {
    let (scale, bytes) = block.split_at_mut(4);
    let nan = bytes.iter().fold(false, |nan, byte| nan | (byte & 0x7f == 0x7f));
    let value = bytemuck::pod_read_unaligned::<f32>(scale) * if nan { f32::NAN } else { 256.0 * factor };
    scale.copy_from_slice(&value.to_le_bytes());
}

/// Undoes [`scale_for_e4m3`].
fn unscale_for_e4m3(block: &mut [u8], factor: f32) {
    let value = bytemuck::pod_read_unaligned::<f32>(&block[..4]) / (256.0 * factor);
    block[..4].copy_from_slice(&value.to_le_bytes());
}

/// A table of weights as codes.
const fn unsigned(values: [i8; 16], zero: u32) -> [u8; 16] {
    let (mut codes, mut index) = ([0; 16], 0);
    while index < codes.len() {
        (codes[index], index) = ((zero as u8).wrapping_add_signed(values[index]), index + 1);
    }
    codes
}

/// Evaluates an expression, or one of two, with a format's routine under the given type name.
macro_rules! on_format {
    ($format:expr, $routine:ident => $body:expr) => {
        on_format!($format, $routine, float => $body, quantized => $body)
    };
    ($format:expr, $routine:ident, float => $float:expr, quantized => $quantized:expr) => {
        on_format!(@arms $format, $routine,
            $float, floats [F32 F16 BF16 FP8],
            $quantized, plain [Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 INT4_G32 INT4_G64 INT4_G128],
            $quantized, nested [Q2_K Q3_K Q4_K Q5_K Q6_K],
            $quantized, tables [IQ4_NL IQ4_XS MXFP4 NVFP4],
            $quantized, books [IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S])
    };
    (@arms $format:expr, $routine:ident, $($body:expr, $module:ident [$($name:ident)*]),*) => {
        match $format {
            $($(tandem_model::Format::$name => {
                type $routine = crate::cpu::formats::$module::$name;
                $body
            })*)*
        }
    };
}
pub(super) use on_format;

/// Whether a format's routine is [`Float`], and not [`Quantized`].
pub fn is_float(format: Format) -> bool {
    on_format!(format, _F, float => true, quantized => false)
}

/// Declares a format's type, with its [`Layout::SHORTS`] and any other items of its layout.
macro_rules! layout {
    ($name:ident, $shorts:expr $(, $item:item)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "it is the format's name")]
        pub struct $name;

        impl super::Layout for $name {
            const FORMAT: tandem_model::Format = tandem_model::Format::$name;
            const SHORTS: std::ops::Range<usize> = $shorts;
            $($item)*
        }
    };
}

/// Makes [`Codes`] from an expression for the values `4 * quad..4 * quad + 4`.
macro_rules! quads {
    ($block:expr, |$quad:ident| $body:expr) => {{
        let mut codes = [$block.simd.splat_word(0); super::QUADS];
        super::unrolled!(S, $quad in ..super::QUADS => codes[$quad] = $body);
        codes
    }};
}

pub mod books;
pub mod floats;
pub mod nested;
pub mod opened;
pub mod plain;
pub mod tables;
