//! Safe code for any CPU. A vector is an array, which the compiler vectorises as well as it can.

use std::array::from_fn;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{LANES, Line, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct Floats([f32; LANES]);

#[derive(Clone, Copy)]
pub struct Words(Line);

operators! { Floats, |a, b|
    Add add Self => Self(from_fn(|i| a.0[i] + b.0[i]));
    Sub sub Self => Self(from_fn(|i| a.0[i] - b.0[i]));
    Mul mul Self => Self(from_fn(|i| a.0[i] * b.0[i]));
    Div div Self => Self(from_fn(|i| a.0[i] / b.0[i]));
}

operators! { Words, |a, b|
    Add add Self => Self(from_fn(|i| a.0[i].wrapping_add(b.0[i])));
    BitAnd bitand Self => Self(from_fn(|i| a.0[i] & b.0[i]));
    BitOr bitor Self => Self(from_fn(|i| a.0[i] | b.0[i]));
    Shl shl usize => Self(from_fn(|i| a.0[i] << b));
    Shr shr usize => Self(from_fn(|i| a.0[i] >> b));
}

impl Simd for Portable {
    const NAME: &str = "portable";
    const SUMS: usize = 2;

    type Floats = Floats;
    type Words = Words;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn prefetch(self, _address: *const Line) {}

    #[inline(always)]
    fn floats(self, values: &[f32; LANES]) -> Floats {
        Floats(*values)
    }

    #[inline(always)]
    fn words(self, values: &Line) -> Words {
        Words(*values)
    }

    #[inline(always)]
    fn float_lanes(self, vector: Floats) -> [f32; LANES] {
        vector.0
    }

    #[inline(always)]
    fn word_lanes(self, vector: Words) -> Line {
        vector.0
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        Floats([value; LANES])
    }

    #[inline(always)]
    fn splat_word(self, value: u32) -> Words {
        Words([value; LANES])
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Floats {
        let mut floats = [0.0; LANES];
        values.reinterpret_cast::<f16>().convert_to_f32_slice(&mut floats);
        Floats(floats)
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[u16; LANES]) -> Floats {
        Floats(from_fn(|i| f32::from_bits(u32::from(values[i]) << 16)))
    }

    #[inline(always)]
    fn widen_bytes(self, values: &[i8; LANES]) -> Words {
        Words(from_fn(|i| i32::from(values[i]).cast_unsigned()))
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Floats) -> [u16; LANES] {
        vector.0.map(|value| f16::from_f32(value).to_bits())
    }

    #[inline(always)]
    fn narrow_bytes(self, vector: Words) -> [u32; LANES / 4] {
        bytemuck::cast(vector.0.map(|word| word as u8))
    }

    #[inline(always)]
    fn convert(self, vector: Words) -> Floats {
        Floats(from_fn(|i| vector.0[i].cast_signed() as f32))
    }

    #[inline(always)]
    fn round(self, vector: Floats) -> Words {
        // From 2^23 up, floats are whole numbers, so the addition rounds.
        const WHOLE: f32 = (3 << 22) as f32;
        Words(from_fn(|i| (vector.0[i] + WHOLE).to_bits().wrapping_sub(WHOLE.to_bits())))
    }

    #[inline(always)]
    fn bits(self, vector: Floats) -> Words {
        Words(bytemuck::cast(vector.0))
    }

    #[inline(always)]
    fn with_bits(self, vector: Words) -> Floats {
        Floats(bytemuck::cast(vector.0))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        a * b + c
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(from_fn(|i| if a.0[i] > b.0[i] { a.0[i] } else { b.0[i] }))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(from_fn(|i| if a.0[i] < b.0[i] { a.0[i] } else { b.0[i] }))
    }

    #[inline(always)]
    fn max_words(self, a: Words, b: Words) -> Words {
        Words(from_fn(|i| a.0[i].max(b.0[i])))
    }

    #[inline(always)]
    fn shift_signed(self, vector: Words, bits: usize) -> Words {
        Words(from_fn(|i| (vector.0[i].cast_signed() >> bits).cast_unsigned()))
    }

    /// It goes byte by byte, so inlining would gain little and make long kernels.
    #[inline(never)]
    fn shuffle(self, table: &[u8; 16], indices: Words) -> Words {
        let indices: [u8; 4 * LANES] = bytemuck::cast(indices.0);
        Words(bytemuck::cast(indices.map(|index| table[usize::from(index) % table.len()])))
    }

    #[inline(always)]
    fn sum(self, vector: Floats) -> f32 {
        vector.0.into_iter().sum()
    }

    #[inline(always)]
    fn largest(self, vector: Floats) -> f32 {
        vector.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn dot(self, _code_bits: usize, run: Words, codes: Words, quad: Words) -> Words {
        let (codes, quad): ([u16; 2 * LANES], [i16; 2 * LANES]) =
            (bytemuck::cast(codes.0), bytemuck::cast(quad.0));
        // Any one product fits 16 bits, the width that every vector unit multiplies.
        let low: [i16; 2 * LANES] =
            from_fn(|i| (codes[i] & 255).cast_signed().wrapping_mul(quad[i] << 8 >> 8));
        let high: [i16; 2 * LANES] = from_fn(|i| (codes[i] >> 8).cast_signed().wrapping_mul(quad[i] >> 8));
        let (low, high) = (Words(bytemuck::cast(low)), Words(bytemuck::cast(high)));
        let pairs = |products: Words| self.shift_signed(products << 16, 16) + self.shift_signed(products, 16);
        run + pairs(low) + pairs(high)
    }
}
