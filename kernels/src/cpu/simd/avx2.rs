//! AVX2 with FMA and F16C. A vector is two registers, and a run of byte products is summed in 16 bits.

use std::arch::x86_64::*;

use super::{LANES, Line, Simd};

#[derive(Clone, Copy)]
pub struct Avx2(());

#[derive(Clone, Copy)]
pub struct Floats([__m256; 2]);

#[derive(Clone, Copy)]
pub struct Words([__m256i; 2]);

/// An expression's value for each of the two registers.
macro_rules! both {
    (|$index:ident| $body:expr) => {
        native!([
            {
                let $index = 0;
                $body
            },
            {
                let $index = 1;
                $body
            }
        ])
    };
}

/// Folds a vector's lanes into one.
macro_rules! across {
    ($vector:expr, $fold:ident) => {{
        let [a, b, c, d]: [__m128; 4] = bytemuck::cast($vector.0);
        let four = native!($fold($fold(a, c), $fold(b, d)));
        let two = native!($fold(four, _mm_movehl_ps(four, four)));
        native!(_mm_cvtss_f32($fold(two, _mm_movehdup_ps(two))))
    }};
}

/// Hides where a sum came from. The compiler would turn a chain of them into a tree too wide for the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(pure, nomem, nostack, preserves_flags))
    };
    sum
}

operators! { Floats, |a, b|
    Add add Self => Self(both!(|i| _mm256_add_ps(a.0[i], b.0[i])));
    Sub sub Self => Self(both!(|i| _mm256_sub_ps(a.0[i], b.0[i])));
    Mul mul Self => Self(both!(|i| _mm256_mul_ps(a.0[i], b.0[i])));
    Div div Self => Self(both!(|i| _mm256_div_ps(a.0[i], b.0[i])));
}

operators! { Words, |a, b|
    Add add Self => Self(both!(|i| _mm256_add_epi32(a.0[i], b.0[i])));
    BitAnd bitand Self => Self(both!(|i| _mm256_and_si256(a.0[i], b.0[i])));
    BitOr bitor Self => Self(both!(|i| _mm256_or_si256(a.0[i], b.0[i])));
    Shl shl usize => Self(both!(|i| _mm256_sllv_epi32(a.0[i], _mm256_set1_epi32(b as i32))));
    Shr shr usize => Self(both!(|i| _mm256_srlv_epi32(a.0[i], _mm256_set1_epi32(b as i32))));
}

impl Simd for Avx2 {
    const NAME: &str = "avx2";
    const SUMS: usize = 6;
    const UNROLLS: bool = true;

    type Floats = Floats;
    type Words = Words;

    fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn entry<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        native!(entry(kernel))
    }

    #[inline(always)]
    fn prefetch(self, address: *const Line) {
        native!(_mm_prefetch::<_MM_HINT_T0>(address.cast()))
    }

    #[inline(always)]
    fn floats(self, values: &[f32; LANES]) -> Floats {
        Floats(bytemuck::cast(*values))
    }

    #[inline(always)]
    fn words(self, values: &Line) -> Words {
        Words(bytemuck::cast(*values))
    }

    #[inline(always)]
    fn float_lanes(self, vector: Floats) -> [f32; LANES] {
        bytemuck::cast(vector.0)
    }

    #[inline(always)]
    fn word_lanes(self, vector: Words) -> Line {
        bytemuck::cast(vector.0)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        Floats([native!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn splat_word(self, value: u32) -> Words {
        Words([native!(_mm256_set1_epi32(value.cast_signed())); 2])
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Floats {
        let halves: [__m128i; 2] = bytemuck::cast(*values);
        Floats(both!(|i| _mm256_cvtph_ps(halves[i])))
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[u16; LANES]) -> Floats {
        let halves: [__m128i; 2] = bytemuck::cast(*values);
        self.with_bits(Words(both!(|i| _mm256_cvtepu16_epi32(halves[i]))) << 16)
    }

    #[inline(always)]
    fn widen_bytes(self, values: &[i8; LANES]) -> Words {
        let halves: [i64; 2] = bytemuck::cast(*values);
        Words(both!(|i| _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[i]))))
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Floats) -> [u16; LANES] {
        bytemuck::cast(both!(|i| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector.0[i])))
    }

    #[inline(always)]
    fn narrow_bytes(self, vector: Words) -> [u32; LANES / 4] {
        let shorts = both!(|i| _mm_packs_epi32(
            _mm256_castsi256_si128(vector.0[i]),
            _mm256_extracti128_si256::<1>(vector.0[i])
        ));
        bytemuck::cast(native!(_mm_packs_epi16(shorts[0], shorts[1])))
    }

    #[inline(always)]
    fn convert(self, vector: Words) -> Floats {
        Floats(both!(|i| _mm256_cvtepi32_ps(vector.0[i])))
    }

    #[inline(always)]
    fn round(self, vector: Floats) -> Words {
        Words(both!(|i| _mm256_cvtps_epi32(vector.0[i])))
    }

    #[inline(always)]
    fn bits(self, vector: Floats) -> Words {
        Words(both!(|i| _mm256_castps_si256(vector.0[i])))
    }

    #[inline(always)]
    fn with_bits(self, vector: Words) -> Floats {
        Floats(both!(|i| _mm256_castsi256_ps(vector.0[i])))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(both!(|i| _mm256_fmadd_ps(a.0[i], b.0[i], c.0[i])))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(both!(|i| _mm256_max_ps(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(both!(|i| _mm256_min_ps(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn max_words(self, a: Words, b: Words) -> Words {
        Words(both!(|i| _mm256_max_epu32(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn shift_signed(self, vector: Words, bits: usize) -> Words {
        Words(both!(|i| _mm256_srav_epi32(vector.0[i], _mm256_set1_epi32(bits as i32))))
    }

    #[inline(always)]
    fn shuffle(self, table: &[u8; 16], indices: Words) -> Words {
        Words(both!(|i| _mm256_shuffle_epi8(
            _mm256_broadcastsi128_si256(bytemuck::cast(*table)),
            indices.0[i]
        )))
    }

    #[inline(always)]
    fn sum(self, vector: Floats) -> f32 {
        across!(vector, _mm_add_ps)
    }

    #[inline(always)]
    fn largest(self, vector: Floats) -> f32 {
        across!(vector, _mm_max_ps)
    }

    #[inline(always)]
    fn dot(self, code_bits: usize, run: Words, codes: Words, quad: Words) -> Words {
        let products = if code_bits == 8 {
            // A pair of products of whole bytes would saturate, so the codes are centred and give up their signs.
            let signed = both!(|i| _mm256_xor_si256(codes.0[i], _mm256_set1_epi8(i8::MIN)));
            both!(|i| _mm256_maddubs_epi16(
                _mm256_abs_epi8(signed[i]),
                _mm256_sign_epi8(quad.0[i], signed[i])
            ))
        } else {
            both!(|i| _mm256_maddubs_epi16(codes.0[i], quad.0[i]))
        };
        if Self::run_length(code_bits) == 1 {
            return Words(products);
        }
        Words(both!(|i| opaque(_mm256_add_epi16(run.0[i], products[i]))))
    }

    #[inline(always)]
    fn centre(code_bits: usize) -> u32 {
        if code_bits == 8 { 128 } else { 0 }
    }

    #[inline(always)]
    fn run_length(code_bits: usize) -> usize {
        (128 >> code_bits).max(1)
    }

    #[inline(always)]
    fn open_run(self, _total: Words) -> Words {
        self.splat_word(0)
    }

    #[inline(always)]
    fn close_run(self, total: Words, run: Words) -> Words {
        total + Words(both!(|i| _mm256_madd_epi16(run.0[i], _mm256_set1_epi16(1))))
    }
}
