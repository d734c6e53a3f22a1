//! NEON, with the dot-product instructions or without. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{LANES, Line, Simd};

#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(());

pub type NeonDot = Neon<true>;
/// For boards such as the Raspberry Pi 4.
pub type NeonPlain = Neon<false>;

#[derive(Clone, Copy)]
pub struct Floats([float32x4_t; 4]);

#[derive(Clone, Copy)]
pub struct Words([uint32x4_t; 4]);

/// An expression's value for each of the four registers.
macro_rules! each {
    (|$index:ident| $body:expr) => {
        each!(|$index| $body; 0 1 2 3)
    };
    (|$index:ident| $body:expr; $($value:literal)*) => {
        native!([$({
            let $index = $value;
            $body
        }),*])
    };
}

/// Does what `vdotq_s32` does, if no byte of `b` is -128, so that a pair of products fits 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn widening_dot(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
}

operators! { Floats, |a, b|
    Add add Self => Self(each!(|i| vaddq_f32(a.0[i], b.0[i])));
    Sub sub Self => Self(each!(|i| vsubq_f32(a.0[i], b.0[i])));
    Mul mul Self => Self(each!(|i| vmulq_f32(a.0[i], b.0[i])));
    Div div Self => Self(each!(|i| vdivq_f32(a.0[i], b.0[i])));
}

operators! { Words, |a, b|
    Add add Self => Self(each!(|i| vaddq_u32(a.0[i], b.0[i])));
    BitAnd bitand Self => Self(each!(|i| vandq_u32(a.0[i], b.0[i])));
    BitOr bitor Self => Self(each!(|i| vorrq_u32(a.0[i], b.0[i])));
    Shl shl usize => Self(each!(|i| vshlq_u32(a.0[i], vdupq_n_s32(b as i32))));
    Shr shr usize => Self(each!(|i| vshlq_u32(a.0[i], vdupq_n_s32((b as i32).wrapping_neg()))));
}

impl<const DOT: bool> Simd for Neon<DOT> {
    const NAME: &str = if DOT { "neon-dot" } else { "neon" };
    const SUMS: usize = 4;
    const UNROLLS: bool = true;

    type Floats = Floats;
    type Words = Words;

    fn detect() -> Option<Self> {
        (!DOT || is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn entry<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        fn plain_entry<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        if DOT { native!(entry(kernel)) } else { plain_entry(kernel) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const Line) {
        native!(asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)))
    }

    #[inline(always)]
    fn floats(self, values: &[f32; LANES]) -> Floats {
        native!(transmute::<[f32; LANES], Floats>(*values))
    }

    #[inline(always)]
    fn words(self, values: &Line) -> Words {
        native!(transmute::<Line, Words>(*values))
    }

    #[inline(always)]
    fn float_lanes(self, vector: Floats) -> [f32; LANES] {
        native!(transmute::<Floats, [f32; LANES]>(vector))
    }

    #[inline(always)]
    fn word_lanes(self, vector: Words) -> Line {
        native!(transmute::<Words, Line>(vector))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        Floats([native!(vdupq_n_f32(value)); 4])
    }

    #[inline(always)]
    fn splat_word(self, value: u32) -> Words {
        Words([native!(vdupq_n_u32(value)); 4])
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Floats {
        Floats(each!(|i| vcvt_f32_f16(transmute::<[u16; LANES], [float16x4_t; 4]>(*values)[i])))
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[u16; LANES]) -> Floats {
        self.with_bits(Words(each!(|i| vshll_n_u16::<16>(
            transmute::<[u16; LANES], [uint16x4_t; 4]>(*values)[i]
        ))))
    }

    #[inline(always)]
    fn widen_bytes(self, values: &[i8; LANES]) -> Words {
        let bytes = native!(transmute::<[i8; LANES], [int8x8_t; 2]>(*values));
        let shorts =
            native!(transmute::<[int16x8_t; 2], [int16x4_t; 4]>([vmovl_s8(bytes[0]), vmovl_s8(bytes[1])]));
        Words(each!(|i| vreinterpretq_u32_s32(vmovl_s16(shorts[i]))))
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Floats) -> [u16; LANES] {
        let halves = each!(|i| vcvt_f16_f32(vector.0[i]));
        native!(transmute::<[float16x4_t; 4], [u16; LANES]>(halves))
    }

    #[inline(always)]
    fn narrow_bytes(self, vector: Words) -> [u32; LANES / 4] {
        bytemuck::cast(self.word_lanes(vector).map(|word| word as u8))
    }

    #[inline(always)]
    fn convert(self, vector: Words) -> Floats {
        Floats(each!(|i| vcvtq_f32_s32(vreinterpretq_s32_u32(vector.0[i]))))
    }

    #[inline(always)]
    fn round(self, vector: Floats) -> Words {
        Words(each!(|i| vreinterpretq_u32_s32(vcvtnq_s32_f32(vector.0[i]))))
    }

    #[inline(always)]
    fn bits(self, vector: Floats) -> Words {
        Words(each!(|i| vreinterpretq_u32_f32(vector.0[i])))
    }

    #[inline(always)]
    fn with_bits(self, vector: Words) -> Floats {
        Floats(each!(|i| vreinterpretq_f32_u32(vector.0[i])))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(each!(|i| vfmaq_f32(c.0[i], a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(each!(|i| vbslq_f32(vcgtq_f32(a.0[i], b.0[i]), a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(each!(|i| vbslq_f32(vcltq_f32(a.0[i], b.0[i]), a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn max_words(self, a: Words, b: Words) -> Words {
        Words(each!(|i| vmaxq_u32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn shift_signed(self, vector: Words, bits: usize) -> Words {
        let right = native!(vdupq_n_s32((bits as i32).wrapping_neg()));
        Words(each!(|i| vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(vector.0[i]), right))))
    }

    #[inline(always)]
    fn shuffle(self, table: &[u8; 16], indices: Words) -> Words {
        Words(each!(|i| vreinterpretq_u32_u8(vqtbl1q_u8(
            vld1q_u8(table.as_ptr()),
            vreinterpretq_u8_u32(indices.0[i])
        ))))
    }

    #[inline(always)]
    fn sum(self, Floats([a, b, c, d]): Floats) -> f32 {
        native!(vaddvq_f32(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d))))
    }

    #[inline(always)]
    fn largest(self, Floats([a, b, c, d]): Floats) -> f32 {
        native!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))))
    }

    /// Both operands are signed, so whole bytes are centred.
    #[inline(always)]
    fn dot(self, code_bits: usize, run: Words, codes: Words, quad: Words) -> Words {
        let centres = self.splat_word(0x0101_0101 * Self::centre(code_bits));
        Words(each!(|i| {
            let (sums, quad) = (vreinterpretq_s32_u32(run.0[i]), vreinterpretq_s8_u32(quad.0[i]));
            let codes = vreinterpretq_s8_u32(veorq_u32(codes.0[i], centres.0[i]));
            vreinterpretq_u32_s32(if DOT {
                vdotq_s32(sums, codes, quad)
            } else {
                widening_dot(sums, codes, quad)
            })
        }))
    }

    #[inline(always)]
    fn centre(code_bits: usize) -> u32 {
        if code_bits == 8 { 128 } else { 0 }
    }
}
