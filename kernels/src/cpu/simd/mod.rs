//! The vector operations that every kernel is written in. An instruction tier is one implementation.
//!
//! A vector has 16 lanes of 32 bits on every tier, so layouts in memory do not depend on the tier. A kernel
//! is a generic `#[inline(always)]` function, which [`Simd::enter`] compiles with the tier's instructions.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Shl, Shr, Sub};

pub const LANES: usize = 16;

/// One vector in memory, which is also one cache line.
pub type Line = [u32; LANES];

/// A table for [`Simd::look_up`].
#[repr(align(64))]
pub struct Table(pub [u16; 1 << Table::MOST_BITS]);

impl Table {
    pub const MOST_BITS: usize = 10;
}

/// Implements operators for a vector type, each from an expression over its two operands.
macro_rules! operators {
    ($vector:ty, |$a:ident, $b:ident| $($operator:ident $method:ident $right:ty => $body:expr;)*) => {$(
        impl std::ops::$operator<$right> for $vector {
            type Output = Self;
            #[inline(always)]
            fn $method(self, $b: $right) -> Self {
                let $a = self;
                $body
            }
        }
    )*};
}

/// Evaluates an expression over intrinsics, in a module whose values exist only where the CPU has them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! native {
    ($body:expr) => {
        // SAFETY: a tier's vectors come only from its token, which `detect` makes after finding the
        // instructions. Memory is touched only as whole arrays, and any bits are a valid vector or array.
        unsafe { $body }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;

#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

#[cfg(target_arch = "aarch64")]
pub use neon::{NeonDot, NeonPlain};
#[cfg(not(target_arch = "aarch64"))]
pub use portable::Portable;

/// A token which proves that the CPU has a tier's instructions.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &str;
    /// How many vectors a tile may keep in registers as sums.
    const SUMS: usize;
    /// Where a vector is several registers, the compiler leaves short loops rolled, so that their shifts are not
    /// constants and their arrays are not registers. [`unrolled`] then writes them out.
    const UNROLLS: bool = false;

    type Floats: Copy
        + Add<Output = Self::Floats>
        + Sub<Output = Self::Floats>
        + Mul<Output = Self::Floats>
        + Div<Output = Self::Floats>;
    /// Arithmetic wraps, and `>>` shifts zeros in.
    type Words: Copy
        + Add<Output = Self::Words>
        + BitAnd<Output = Self::Words>
        + BitOr<Output = Self::Words>
        + Shl<usize, Output = Self::Words>
        + Shr<usize, Output = Self::Words>;

    fn detect() -> Option<Self>;
    /// Runs `kernel`, which must be `#[inline(always)]`, compiled for this tier.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// A hint. The address may be anything.
    fn prefetch(self, address: *const Line);

    fn floats(self, values: &[f32; LANES]) -> Self::Floats;
    fn words(self, values: &Line) -> Self::Words;
    fn float_lanes(self, vector: Self::Floats) -> [f32; LANES];
    fn word_lanes(self, vector: Self::Words) -> Line;
    fn splat(self, value: f32) -> Self::Floats;
    fn splat_word(self, value: u32) -> Self::Words;
    fn widen_f16(self, values: &[u16; LANES]) -> Self::Floats;
    fn widen_bf16(self, values: &[u16; LANES]) -> Self::Floats;
    fn widen_bytes(self, values: &[i8; LANES]) -> Self::Words;
    fn narrow_f16(self, vector: Self::Floats) -> [u16; LANES];
    /// The lanes as signed bytes, four to a word. Lanes that do not fit give any byte.
    fn narrow_bytes(self, vector: Self::Words) -> [u32; LANES / 4];

    /// Reads the words as signed.
    fn convert(self, vector: Self::Words) -> Self::Floats;
    /// To the nearest signed word. Lanes that do not fit give any word.
    fn round(self, vector: Self::Floats) -> Self::Words;
    fn bits(self, vector: Self::Floats) -> Self::Words;
    fn with_bits(self, vector: Self::Words) -> Self::Floats;

    /// `a * b + c`
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Gives `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Gives `b` where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn max_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_signed(self, vector: Self::Words, bits: usize) -> Self::Words;
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn shuffle(self, table: &[u8; 16], indices: Self::Words) -> Self::Words;

    fn sum(self, vector: Self::Floats) -> f32;
    /// Any lane, if one is NaN.
    fn largest(self, vector: Self::Floats) -> f32;

    /// Adds to each lane the dot product of its four unsigned `codes`, each less [`Simd::centre`], with the
    /// four signed bytes of `quad`, none of which is -128. `run` is in a form of the tier's own: it comes
    /// from [`Simd::open_run`], takes up to [`Simd::run_length`] products, and ends in [`Simd::close_run`].
    fn dot(self, code_bits: usize, run: Self::Words, codes: Self::Words, quad: Self::Words) -> Self::Words;

    /// Replaces each half of each word, which is below `2^bits`, by that entry of the table. `bits` is 6 or more.
    /// A load for each entry is quicker than a gather.
    #[inline(never)]
    fn look_up(self, table: &Table, _bits: usize, lines: &mut [Line]) {
        let entry = |index: u32| u32::from(table.0[index as usize % table.0.len()]);
        for line in lines {
            line.iter_mut().for_each(|pair| *pair = entry(*pair) | entry(*pair >> 16) << 16);
        }
    }

    #[inline(always)]
    fn centre(_code_bits: usize) -> u32 {
        0
    }

    #[inline(always)]
    fn run_length(_code_bits: usize) -> usize {
        usize::MAX
    }

    #[inline(always)]
    fn open_run(self, total: Self::Words) -> Self::Words {
        total
    }

    /// The total that the run was opened with, plus the run's products.
    #[inline(always)]
    fn close_run(self, _total: Self::Words, run: Self::Words) -> Self::Words {
        run
    }

    #[inline(always)]
    fn sum_words(self, vector: Self::Words) -> u32 {
        self.word_lanes(vector).into_iter().fold(0, u32::wrapping_add)
    }

    #[inline(always)]
    fn largest_word(self, vector: Self::Words) -> u32 {
        self.word_lanes(vector).into_iter().fold(0, u32::max)
    }

    /// Within 3e-7 of `2^x`. It is exactly 1 at 0, exactly 0 from -127 down, and keeps NaN.
    #[inline(always)]
    fn exp2(self, x: Self::Floats) -> Self::Floats {
        let x = self.min(self.splat(126.0), self.max(self.splat(-127.0), x));
        let whole = self.round(x);
        let fraction = x - self.convert(whole);
        let mut power = self.splat(1.540_353e-4);
        // The Taylor series: ln(2)^n / n!
        for term in [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0] {
            power = self.fma(power, fraction, self.splat(term));
        }
        power * self.with_bits((whole + self.splat_word(127)) << 23)
    }

    #[inline(always)]
    fn silu(self, x: Self::Floats) -> Self::Floats {
        self.times_sigmoid(x, x)
    }

    #[inline(always)]
    fn times_sigmoid(self, x: Self::Floats, gate: Self::Floats) -> Self::Floats {
        x / (self.splat(1.0) + self.exp2(gate * self.splat(-std::f32::consts::LOG2_E)))
    }
}

/// Defines the run-time choice among tiers, fastest first.
macro_rules! tiers {
    ($d:tt $($(#[$only:meta])? $tier:ident),*) => {
        #[derive(Clone, Copy)]
        pub enum Tier {
            $($(#[$only])? $tier($tier)),*
        }

        impl Tier {
            /// The tiers that this CPU has, fastest first.
            pub fn available() -> impl Iterator<Item = Self> {
                [$($(#[$only])? $tier::detect().map(Self::$tier)),*].into_iter().flatten()
            }

            pub fn name(self) -> &'static str {
                match self {
                    $($(#[$only])? Self::$tier(_) => $tier::NAME),*
                }
            }
        }

        /// Evaluates an expression with the tier's token.
        macro_rules! on_tier {
            ($d chosen:expr, |$d simd:ident| $d body:expr) => {
                match $d chosen {
                    $($(#[$only])? crate::cpu::simd::Tier::$tier($d simd) => $d body),*
                }
            };
        }
        pub(super) use on_tier;
    };
}

tiers!($
    #[cfg(target_arch = "x86_64")] Avx512,
    #[cfg(target_arch = "x86_64")] Avx2,
    #[cfg(target_arch = "aarch64")] NeonDot,
    #[cfg(target_arch = "aarch64")] NeonPlain,
    #[cfg(not(target_arch = "aarch64"))] Portable
);

/// [`Simd::enter`] on an expression.
macro_rules! enter {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use enter;

/// Runs `body` for each index below `count`, which is at most 8, written out if the tier wants that.
macro_rules! unrolled {
    ($tier:ty, $index:ident in ..$count:expr => $body:expr) => {
        if const { <$tier>::UNROLLS } {
            const { assert!($count <= 8) };
            $crate::cpu::simd::unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7);
        } else {
            #[allow(clippy::needless_range_loop, reason = "the body is written for an index")]
            for $index in 0..const { $count } {
                $body;
            }
        }
    };
    ($index:ident, $count:expr, $body:expr, $($number:literal)*) => {
        $(if const { $number < $count } {
            let $index: usize = $number;
            $body;
        })*
    };
}
pub(super) use unrolled;
