//! One attention operation's keys and values, with a checksum for each token of each head.
//!
//! A sheet is one head's part of one page: a side of keys and then a side of values. Keys are transposed, with a
//! token in each lane, so that scores need no sum across lanes. Values go token by token. With 8-bit elements,
//! each side ends with its tokens' scales.

use std::ops::Range;

use bytemuck::Pod;
use tandem_step::{KvType, PAGE_TOKENS};

use super::memory::{Arena, Region};
use super::simd::{LANES, Line, Simd};
use crate::checksum::checksum;
use crate::{Attend, Result};

/// One number of a key or a value: the bits of an f16, or an `i8`.
pub trait Element: Pod {
    const SCALED: bool;

    fn widen<S: Simd>(simd: S, elements: &[Self; LANES]) -> S::Floats;
    fn narrow<S: Simd>(simd: S, values: S::Floats, scale: f32) -> [Self; LANES];
}

impl Element for u16 {
    const SCALED: bool = false;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: &[u16; LANES]) -> S::Floats {
        simd.widen_f16(elements)
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, values: S::Floats, _scale: f32) -> [u16; LANES] {
        simd.narrow_f16(values)
    }
}

impl Element for i8 {
    const SCALED: bool = true;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, elements: &[i8; LANES]) -> S::Floats {
        simd.convert(simd.widen_bytes(elements))
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, values: S::Floats, scale: f32) -> [i8; LANES] {
        bytemuck::cast(simd.narrow_bytes(simd.round(values / simd.splat(scale))))
    }
}

pub struct Cache {
    pub kv: KvType,
    pub size: usize,
    pages: usize,
    /// The bytes of a side.
    side: usize,
    pub sheets: Region<u8>,
    /// Each token's share of the sum of its sheet's words.
    pub sums: Region<u32>,
}

#[derive(Clone, Copy)]
pub struct Sheet<'a, E> {
    pub keys: &'a [[E; LANES]],
    pub values: &'a [[E; LANES]],
    /// Of the keys and of the values, if they have any.
    pub scales: [&'a [f32]; 2],
    sums: &'a [u32],
}

impl Cache {
    pub fn new(arena: &mut Arena, &Attend { heads, kv, .. }: &Attend, pages: usize) -> Result<Self> {
        let side = PAGE_TOKENS
            * match kv {
                KvType::F16 => 2 * heads.size,
                KvType::Q8 => heads.size + size_of::<f32>(),
            };
        let sheets = arena.touched(&[heads.kv, pages, 2, side])?;
        Ok(Self {
            kv,
            size: heads.size,
            pages,
            side,
            sheets,
            sums: arena.touched(&[heads.kv, pages, PAGE_TOKENS])?,
        })
    }

    /// Where in `sums` a sheet's tokens start.
    #[inline(always)]
    pub fn first_token(&self, head: usize, page: u32) -> usize {
        (head * self.pages + page as usize) * PAGE_TOKENS
    }

    /// Where in `sheets` a sheet's keys and its values lie.
    #[inline(always)]
    pub fn sides(&self, head: usize, page: u32) -> [Range<usize>; 2] {
        let values = (2 * (head * self.pages + page as usize) + 1) * self.side;
        [values - self.side..values, values..values + self.side]
    }

    /// # Safety
    /// Nobody may be reading the cache, or writing the same token of this head and page.
    #[inline(always)]
    pub unsafe fn write<S: Simd, E: Element>(
        &self,
        simd: S,
        head: usize,
        page: u32,
        token: usize,
        entry: [&[f32]; 2],
    ) {
        let put = |at: usize, bytes: &[u8]| {
            // SAFETY: the caller has this token to itself.
            unsafe { self.sheets.part(at, bytes.len()) }.copy_from_slice(bytes);
            checksum(bytes) << (at % 4 * 8)
        };
        let (sides, mut scales, mut sum) = (self.sides(head, page), [1.0; 2], 0u32);
        for ((side, values), scale) in sides.iter().zip(entry).zip(&mut scales).filter(|_| E::SCALED) {
            // As bits, infinity and NaN are the largest, so they reach the scale.
            let peak =
                values.iter().map(|value| value.abs().to_bits()).fold(f32::MIN_POSITIVE.to_bits(), u32::max);
            *scale = f32::from_bits(peak) / 127.0;
            sum = sum.wrapping_add(put(side.end - 4 * (PAGE_TOKENS - token), &scale.to_le_bytes()));
        }
        for (index, (key, value)) in entry[0].as_chunks().0.iter().zip(entry[1].as_chunks().0).enumerate() {
            for (lane, element) in E::narrow(simd, simd.floats(key), scales[0]).iter().enumerate() {
                let at = sides[0].start + ((index * LANES + lane) * PAGE_TOKENS + token) * size_of::<E>();
                sum = sum.wrapping_add(put(at, bytemuck::bytes_of(element)));
            }
            let at = sides[1].start + (token * self.size + index * LANES) * size_of::<E>();
            let elements = E::narrow(simd, simd.floats(value), scales[1]);
            sum = sum.wrapping_add(put(at, bytemuck::cast_slice(&elements)));
        }
        // SAFETY: as above.
        let place = unsafe { self.sums.part(self.first_token(head, page) + token, 1) };
        place[0] = sum;
    }

    #[inline(always)]
    pub fn sheet<E: Element>(&self, head: usize, page: u32) -> Sheet<'_, E> {
        let ([keys, values], elements) = (self.sides(head, page), PAGE_TOKENS * self.size * size_of::<E>());
        let (keys, values) = (self.sheets[keys].split_at(elements), self.sheets[values].split_at(elements));
        Sheet {
            keys: bytemuck::cast_slice::<_, E>(keys.0).as_chunks().0,
            values: bytemuck::cast_slice::<_, E>(values.0).as_chunks().0,
            scales: [bytemuck::cast_slice(keys.1), bytemuck::cast_slice(values.1)],
            sums: &self.sums[self.first_token(head, page)..][..PAGE_TOKENS],
        }
    }

    /// Flips a bit in one side of a page's sheets.
    #[cfg(any(test, feature = "faults"))]
    pub fn flip(&mut self, page: u32, side: usize, bit: u64) {
        let heads = self.sums.len() / self.first_token(1, 0);
        let side = self.sides((bit / 8 / self.side as u64) as usize % heads, page)[side].clone();
        super::memory::flip(&mut self.sheets[side], bit);
    }
}

impl<E: Element> Sheet<'_, E> {
    /// Whether the first `tokens` match their checksums. Later ones may be anything.
    #[inline(always)]
    pub fn intact<S: Simd>(&self, simd: S, tokens: usize) -> bool {
        let mut mask = [0; 2 * PAGE_TOKENS];
        mask[..tokens * size_of::<E>()].fill(u8::MAX);
        let mask: [Line; 2] = bytemuck::cast(mask);
        let mut sums = [simd.splat_word(0); 2];
        let keys: &[Line] = bytemuck::cast_slice(self.keys.as_flattened());
        for lines in keys.as_chunks::<2>().0 {
            for line in 0..2 {
                sums[line] =
                    sums[line] + (simd.words(&lines[line]) & simd.words(&mask[line % size_of::<E>()]));
            }
        }
        let values = checksum(self.values[..self.values.len() / PAGE_TOKENS * tokens].as_flattened());
        let mut found = values.wrapping_add(simd.sum_words(sums[0] + sums[1]));
        for scales in self.scales.into_iter().filter(|_| E::SCALED) {
            found = found.wrapping_add(checksum(&scales[..tokens]));
        }
        found == checksum(&self.sums[..tokens])
    }
}
