//! One attention operation's f16 keys and values, with a checksum for each token of each head.
//!
//! A sheet is one head's part of one page. Its keys are transposed, with a token in each lane, so that scores
//! need no sum across lanes. Its values follow, token by token.

use tandem_step::PAGE_TOKENS;

use super::memory::{Arena, Region};
use super::simd::{LANES, Line, Simd};
use crate::{Heads, Result};

/// One vector's worth of f16.
pub type Halves = [u16; LANES];

pub struct Cache {
    size: usize,
    pages: usize,
    sheets: Region<u16>,
    /// Each token's share of the sum of its sheet's words.
    sums: Region<u32>,
}

#[derive(Clone, Copy)]
pub struct Sheet<'a> {
    pub keys: &'a [Halves],
    pub values: &'a [Halves],
    sums: &'a [u32],
}

impl Cache {
    pub fn new(arena: &mut Arena, heads: Heads, pages: usize) -> Result<Self> {
        Ok(Self {
            size: heads.size,
            pages,
            sheets: arena.touched(&[heads.kv, pages, 2 * PAGE_TOKENS, heads.size])?,
            sums: arena.touched(&[heads.kv, pages, PAGE_TOKENS])?,
        })
    }

    /// The index of a sheet's first token, among those of all sheets.
    fn first_token(&self, head: usize, page: u32) -> usize {
        (head * self.pages + page as usize) * PAGE_TOKENS
    }

    /// # Safety
    /// Nobody may be reading the cache, or writing the same token of this head and page.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(
        &self,
        simd: S,
        head: usize,
        page: u32,
        token: usize,
        [key, value]: [&[f32]; 2],
    ) {
        let first = self.first_token(head, page);
        let (keys, values) = (2 * first * self.size, (2 * first + PAGE_TOKENS + token) * self.size);
        let mut sum = 0u32;
        for (index, (key, value)) in key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate() {
            let (key, value) = (simd.narrow_f16(simd.floats(key)), simd.narrow_f16(simd.floats(value)));
            for (lane, half) in key.into_iter().enumerate() {
                // SAFETY: the caller has this token to itself.
                let place =
                    unsafe { self.sheets.part(keys + (index * LANES + lane) * PAGE_TOKENS + token, 1) };
                place[0] = half;
            }
            // SAFETY: as above.
            unsafe { self.sheets.part(values + index * LANES, LANES) }.copy_from_slice(&value);
            let key_sum = key.into_iter().map(u32::from).sum::<u32>() << (token % 2 * 16);
            let value: [u32; LANES / 2] = bytemuck::cast(value);
            sum = value.into_iter().fold(sum.wrapping_add(key_sum), u32::wrapping_add);
        }
        // SAFETY: as above.
        let place = unsafe { self.sums.part(first + token, 1) };
        place[0] = sum;
    }

    #[inline(always)]
    pub fn sheet(&self, head: usize, page: u32) -> Sheet<'_> {
        let first = self.first_token(head, page);
        let sheet = self.sheets[2 * first * self.size..][..2 * PAGE_TOKENS * self.size].as_chunks().0;
        let (keys, values) = sheet.split_at(sheet.len() / 2);
        Sheet { keys, values, sums: &self.sums[first..][..PAGE_TOKENS] }
    }

    #[cfg(any(test, feature = "faults"))]
    pub fn corrupt(&mut self, page: u32, values: bool) {
        let index = (2 * self.first_token(0, page) + usize::from(values) * PAGE_TOKENS) * self.size;
        self.sheets[index] ^= 1;
    }
}

impl Sheet<'_> {
    /// Whether the first `tokens` match their checksums. Later ones may be anything.
    #[inline(always)]
    pub fn intact<S: Simd>(&self, simd: S, tokens: usize) -> bool {
        let mut mask = [0; PAGE_TOKENS];
        mask[..tokens].fill(u16::MAX);
        let mask: [Line; 2] = bytemuck::cast(mask);
        let mut sums = [simd.splat_word(0); 2];
        for element in bytemuck::cast_slice::<_, [Line; 2]>(self.keys) {
            for half in 0..2 {
                sums[half] = sums[half] + (simd.words(&element[half]) & simd.words(&mask[half]));
            }
        }
        let values: &[u32] = bytemuck::cast_slice(&self.values[..self.values.len() / PAGE_TOKENS * tokens]);
        let found = values.iter().copied().fold(simd.sum_words(sums[0] + sums[1]), u32::wrapping_add);
        found == self.sums[..tokens].iter().copied().fold(0, u32::wrapping_add)
    }
}
