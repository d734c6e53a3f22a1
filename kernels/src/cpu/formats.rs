//! One routine for each weight format, which the shared matrix kernels call.
//!
//! A panel keeps a block of each of its rows transposed: first one line for each f16 field, then two lines
//! for each remaining 32-bit word. So a routine reads like the scalar decoder, with a row in every lane.

use std::ops::Range;

use tandem_model::Format;

use super::simd::{LANES, Line, Simd};

/// The values that share one activation scale.
pub const GROUP: usize = 32;
/// The words that hold a group as bytes.
pub const QUADS: usize = GROUP / 4;

/// Whether a format's routine is [`Float`], and not [`Quantized`].
pub fn is_float(format: Format) -> bool {
    format.block_values() == 1 || format == Format::FP8
}

/// How a format's blocks are transposed into a panel.
pub trait Layout {
    const FORMAT: Format;
    /// The bytes of a block that are 16-bit floats. The others must make up whole words.
    const SHORTS: Range<usize>;

    /// Moves a stored block's bits to where the routine wants them. Doing it twice must change nothing.
    #[inline(always)]
    fn rearrange(_block: &mut [u8]) {}
}

/// A format whose weights are `scale * (code - ZERO) - minimum`.
pub trait Quantized: Layout {
    /// Codes are below 2 to this power.
    const CODE_BITS: usize;
    const ZERO: u32 = 0;
    const MINIMUMS: bool = false;
    /// How many scales a group has: one, or one for each 16 values.
    const SCALES: usize = 1;

    /// The codes of the values `4 * quad..4 * quad + 4` of one of the block's groups, a byte each.
    fn codes<S: Simd>(block: Block<S>, group: usize, quad: usize) -> S::Words;

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _group: usize, _part: usize) -> S::Floats {
        block.simd.splat(0.0)
    }
}

/// A format whose block is one value.
pub trait Float: Layout {
    fn value<S: Simd>(block: Block<S>) -> S::Floats;
}

/// The same block of 16 rows, which are one half of a panel.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    simd: S,
    shorts: &'a [Line],
    words: &'a [Line],
    half: usize,
}

impl<'a, S: Simd> Block<'a, S> {
    #[inline(always)]
    pub fn new<L: Layout>(simd: S, lines: &'a [Line], half: usize) -> Self {
        let (shorts, words) = lines.split_at(L::SHORTS.len() / 2);
        Self { simd, shorts, words, half }
    }

    #[inline(always)]
    fn short(self, index: usize) -> &'a [u16; LANES] {
        &bytemuck::cast_ref::<Line, [[u16; LANES]; 2]>(&self.shorts[index])[self.half]
    }

    #[inline(always)]
    fn f16(self, index: usize) -> S::Floats {
        self.simd.widen_f16(self.short(index))
    }

    /// Words are counted as if the 16-bit floats were not in the block.
    #[inline(always)]
    fn word(self, index: usize) -> S::Words {
        self.simd.words(&self.words[2 * index + self.half])
    }

    /// The given bits of a word, as a number.
    #[inline(always)]
    fn field(self, word: usize, first: usize, bits: usize) -> S::Words {
        self.word(word) >> first & self.simd.splat_word((1 << bits) - 1)
    }

    /// From each byte of a word, `bits` bits that start at bit `from`, moved to start at bit `to`.
    #[inline(always)]
    fn fields(self, word: usize, from: usize, bits: usize, to: usize) -> S::Words {
        let word = self.word(word);
        let moved = if from >= to { word >> (from - to) } else { word << (to - from) };
        moved & self.simd.splat_word(0x0101_0101 * (((1 << bits) - 1) << to))
    }
}

/// Evaluates one of two expressions, with a format's routine under the given type name.
macro_rules! on_format {
    ($format:expr, $routine:ident, float => $float:expr, quantized => $quantized:expr) => {
        on_format!(@arms $format, $routine, $float, [F32 F16 BF16], $quantized, [Q4_0 Q5_0 Q8_0 Q4_K Q5_K Q6_K])
    };
    (@arms $format:expr, $routine:ident, $($body:expr, [$($name:ident)*]),*) => {
        match $format {
            $($(tandem_model::Format::$name => {
                type $routine = crate::cpu::formats::$name;
                $body
            })*)*
            _ => unimplemented!(),
        }
    };
}
pub(super) use on_format;

/// Declares a format's type, with the bytes of its block that are 16-bit floats.
macro_rules! layout {
    ($name:ident, $shorts:expr $(, $rearrange:item)?) => {
        #[allow(non_camel_case_types, reason = "it is the format's name")]
        pub struct $name;

        impl Layout for $name {
            const FORMAT: Format = Format::$name;
            const SHORTS: Range<usize> = $shorts;
            $($rearrange)?
        }
    };
}

layout!(F32, 0..0);

impl Float for F32 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>) -> S::Floats {
        block.simd.with_bits(block.word(0))
    }
}

layout!(F16, 0..2);

impl Float for F16 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>) -> S::Floats {
        block.f16(0)
    }
}

layout!(BF16, 0..2);

impl Float for BF16 {
    #[inline(always)]
    fn value<S: Simd>(block: Block<S>) -> S::Floats {
        block.simd.widen_bf16(block.short(0))
    }
}

layout!(Q4_0, 0..2);

impl Quantized for Q4_0 {
    const CODE_BITS: usize = 4;
    const ZERO: u32 = 8;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize, quad: usize) -> S::Words {
        block.fields(quad % 4, quad / 4 * 4, 4, 0)
    }
}

layout!(
    Q5_0,
    0..2,
    /// Swaps the top two bits of each fifth bit's index with the bottom two, so that each of a quad's fifth
    /// bits lies in its own byte.
    #[inline(always)]
    fn rearrange(block: &mut [u8]) {
        let field: &mut [u8; 4] = (&mut block[2..6]).try_into().expect("it is four bytes");
        let mut bits = u32::from_le_bytes(*field);
        for (distance, lower) in [(7, 0x00aa_00aa), (14, 0x0000_cccc)] {
            let different = (bits ^ bits >> distance) & lower;
            bits ^= different | different << distance;
        }
        *field = bits.to_le_bytes();
    }
);

impl Quantized for Q5_0 {
    const CODE_BITS: usize = 5;
    const ZERO: u32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize, quad: usize) -> S::Words {
        block.fields(1 + quad % 4, quad / 4 * 4, 4, 0) | block.fields(0, quad % 2 * 4 + quad / 2, 1, 4)
    }
}

layout!(
    Q8_0,
    0..2,
    /// Makes the codes unsigned.
    #[inline(always)]
    fn rearrange(block: &mut [u8]) {
        block[2..].iter_mut().for_each(|code| *code ^= 0x80);
    }
);

impl Quantized for Q8_0 {
    const CODE_BITS: usize = 8;
    const ZERO: u32 = 128;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _group: usize, quad: usize) -> S::Words {
        block.word(quad)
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
    fn codes<S: Simd>(block: Block<S>, group: usize, quad: usize) -> S::Words {
        block.fields(3 + group / 2 * 8 + quad, group % 2 * 4, 4, 0)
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

layout!(Q5_K, 0..4);

impl Quantized for Q5_K {
    const CODE_BITS: usize = 5;
    const MINIMUMS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, group: usize, quad: usize) -> S::Words {
        block.fields(11 + group / 2 * 8 + quad, group % 2 * 4, 4, 0)
            | block.fields(3 + quad, group, 1, 0) << 4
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
    fn codes<S: Simd>(block: Block<S>, group: usize, quad: usize) -> S::Words {
        let low = block.fields(group / 4 * 16 + group % 2 * 8 + quad, group / 2 % 2 * 4, 4, 0);
        low | block.fields(32 + group / 4 * 8 + quad, group % 4 * 2, 2, 0) << 4
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, group: usize, part: usize) -> S::Floats {
        let on_top = block.word(48 + group / 2) << (24 - 8 * (group % 2 * 2 + part));
        block.f16(0) * block.simd.convert(block.simd.shift_signed(on_top, 24))
    }
}
