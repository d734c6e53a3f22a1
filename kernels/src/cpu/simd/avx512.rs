//! AVX-512 with VNNI. A vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Line, Simd, Table};

#[derive(Clone, Copy)]
pub struct Avx512(());

#[derive(Clone, Copy)]
pub struct Floats(__m512);

#[derive(Clone, Copy)]
pub struct Words(__m512i);

operators! { Floats, |a, b|
    Add add Self => Self(native!(_mm512_add_ps(a.0, b.0)));
    Sub sub Self => Self(native!(_mm512_sub_ps(a.0, b.0)));
    Mul mul Self => Self(native!(_mm512_mul_ps(a.0, b.0)));
    Div div Self => Self(native!(_mm512_div_ps(a.0, b.0)));
}

operators! { Words, |a, b|
    Add add Self => Self(native!(_mm512_add_epi32(a.0, b.0)));
    BitAnd bitand Self => Self(native!(_mm512_and_si512(a.0, b.0)));
    BitOr bitor Self => Self(native!(_mm512_or_si512(a.0, b.0)));
    Shl shl usize => Self(native!(_mm512_sllv_epi32(a.0, _mm512_set1_epi32(b as i32))));
    Shr shr usize => Self(native!(_mm512_srlv_epi32(a.0, _mm512_set1_epi32(b as i32))));
}

impl Simd for Avx512 {
    const NAME: &str = "avx512-vnni";
    const SUMS: usize = 24;

    type Floats = Floats;
    type Words = Words;

    fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni"))
        .then_some(Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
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
        Floats(native!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn splat_word(self, value: u32) -> Words {
        Words(native!(_mm512_set1_epi32(value.cast_signed())))
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Floats {
        Floats(native!(_mm512_cvtph_ps(bytemuck::cast(*values))))
    }

    #[inline(always)]
    fn widen_bf16(self, values: &[u16; LANES]) -> Floats {
        self.with_bits(Words(native!(_mm512_cvtepu16_epi32(bytemuck::cast(*values)))) << 16)
    }

    #[inline(always)]
    fn widen_bytes(self, values: &[i8; LANES]) -> Words {
        Words(native!(_mm512_cvtepi8_epi32(bytemuck::cast(*values))))
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Floats) -> [u16; LANES] {
        bytemuck::cast(native!(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector.0)))
    }

    #[inline(always)]
    fn narrow_bytes(self, vector: Words) -> [u32; LANES / 4] {
        bytemuck::cast(native!(_mm512_cvtepi32_epi8(vector.0)))
    }

    #[inline(always)]
    fn convert(self, vector: Words) -> Floats {
        Floats(native!(_mm512_cvtepi32_ps(vector.0)))
    }

    #[inline(always)]
    fn round(self, vector: Floats) -> Words {
        Words(native!(_mm512_cvtps_epi32(vector.0)))
    }

    #[inline(always)]
    fn bits(self, vector: Floats) -> Words {
        Words(native!(_mm512_castps_si512(vector.0)))
    }

    #[inline(always)]
    fn with_bits(self, vector: Words) -> Floats {
        Floats(native!(_mm512_castsi512_ps(vector.0)))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(native!(_mm512_fmadd_ps(a.0, b.0, c.0)))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(native!(_mm512_max_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(native!(_mm512_min_ps(a.0, b.0)))
    }

    #[inline(always)]
    fn max_words(self, a: Words, b: Words) -> Words {
        Words(native!(_mm512_max_epu32(a.0, b.0)))
    }

    #[inline(always)]
    fn shift_signed(self, vector: Words, bits: usize) -> Words {
        Words(native!(_mm512_srav_epi32(vector.0, _mm512_set1_epi32(bits as i32))))
    }

    #[inline(always)]
    fn shuffle(self, table: &[u8; 16], indices: Words) -> Words {
        Words(native!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), indices.0)))
    }

    /// A gather is several times slower than permuting each 64 entries and choosing among the results.
    #[inline(always)]
    fn look_up(self, table: &Table, bits: usize, lines: &mut [Line]) {
        for line in lines {
            let indices = self.words(line);
            let mut found = [indices.0; 1 << (Table::MOST_BITS - 6)];
            for (found, entries) in found[..1 << (bits - 6)].iter_mut().zip(table.0.as_chunks::<64>().0) {
                let [low, high] = native!(transmute::<[u16; 64], [__m512i; 2]>(*entries));
                *found = native!(_mm512_permutex2var_epi16(low, indices.0, high));
            }
            for bit in (6..bits).rev() {
                let set = native!(_mm512_test_epi16_mask(indices.0, _mm512_set1_epi16(1 << bit)));
                let distance = 1 << (bit - 6);
                for index in 0..distance {
                    found[index] =
                        native!(_mm512_mask_blend_epi16(set, found[index], found[index + distance]));
                }
            }
            *line = self.word_lanes(Words(found[0]));
        }
    }

    #[inline(always)]
    fn sum(self, vector: Floats) -> f32 {
        native!(_mm512_reduce_add_ps(vector.0))
    }

    #[inline(always)]
    fn largest(self, vector: Floats) -> f32 {
        native!(_mm512_reduce_max_ps(vector.0))
    }

    #[inline(always)]
    fn dot(self, _code_bits: usize, run: Words, codes: Words, quad: Words) -> Words {
        Words(native!(_mm512_dpbusd_epi32(run.0, codes.0, quad.0)))
    }
}
