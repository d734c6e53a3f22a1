//! What one DeltaNet operation keeps for each slot and snapshot, with a checksum for each piece.
//!
//! A head's matrix is cut into strips of 32 value elements, which do not depend on each other.

use tandem_model::Delta;

use super::memory::{Arena, Region};
use super::simd::LANES;
use crate::Result;
use crate::checksum::checksum;

pub const SIZE: usize = Delta::HEAD_DIM;
pub const VECTORS: usize = SIZE / LANES;
pub const STRIP_VECTORS: usize = 2;
pub const STRIPS: usize = VECTORS / STRIP_VECTORS;

pub type Head = [[f32; LANES]; VECTORS];
/// A strip's share of a head.
pub type Piece = [[f32; LANES]; STRIP_VECTORS];
/// One piece for each key element.
pub type Strip = [Piece; SIZE];
/// The convolution's last inputs, oldest first.
pub type History = [Head; Delta::TAPS - 1];

/// Something that each head of each slot keeps from step to step, with its checksum.
pub struct Kept<T> {
    heads: usize,
    values: Region<T>,
    sums: Region<u32>,
}

pub struct State {
    pub heads: Delta,
    /// For the heads of queries, keys and values.
    pub histories: Kept<History>,
    pub matrices: Kept<[Strip; STRIPS]>,
}

impl<T: bytemuck::Pod> Kept<T> {
    fn new(arena: &mut Arena, slots: usize, heads: usize) -> Result<Self> {
        Ok(Self { heads, values: arena.touched(&[slots, heads])?, sums: arena.touched(&[slots, heads])? })
    }

    pub fn get(&self, slot: usize, head: usize) -> &T {
        &self.values[slot * self.heads + head]
    }

    /// Takes its checksum afterwards.
    pub fn change(&mut self, slot: usize, head: usize, change: impl FnOnce(&mut T)) {
        let index = slot * self.heads + head;
        change(&mut self.values[index]);
        self.sums[index] = checksum(&self.values[index..=index]);
    }

    fn intact(&self, slot: usize) -> bool {
        (slot * self.heads..(slot + 1) * self.heads)
            .all(|index| checksum(&self.values[index..=index]) == self.sums[index])
    }

    /// Zeros it first if `fresh`.
    ///
    /// # Safety
    /// Nobody else may be using this head of this slot.
    #[allow(clippy::mut_from_ref, reason = "the caller promises that it is the only borrower")]
    #[inline(always)]
    pub unsafe fn open(&self, slot: usize, head: usize, fresh: bool) -> (&mut T, &mut u32) {
        let index = slot * self.heads + head;
        // SAFETY: the caller has both to itself.
        let (value, sum) = unsafe { (&mut self.values.part(index, 1)[0], &mut self.sums.part(index, 1)[0]) };
        if fresh {
            bytemuck::write_zeroes(value);
            *sum = 0;
        }
        (value, sum)
    }

    /// # Safety
    /// Nobody else may be using these two slots, which differ.
    unsafe fn copy(&self, from: usize, to: usize) {
        for head in 0..self.heads {
            // SAFETY: the caller has both to itself.
            let (from, to) = unsafe { (self.open(from, head, false), self.open(to, head, false)) };
            (*to.0, *to.1) = (*from.0, *from.1);
        }
    }

    #[cfg(any(test, feature = "faults"))]
    pub fn flip(&mut self, slot: u32, bit: u64) {
        super::memory::flip(&mut self.values[slot as usize * self.heads..][..self.heads], bit);
    }
}

impl State {
    pub fn new(arena: &mut Arena, heads: Delta, slots: usize) -> Result<Self> {
        Ok(Self {
            heads,
            histories: Kept::new(arena, slots, heads.channels() / SIZE)?,
            matrices: Kept::new(arena, slots, heads.value_heads)?,
        })
    }

    pub fn intact(&self, slot: usize) -> bool {
        self.histories.intact(slot) && self.matrices.intact(slot)
    }

    /// The checksums go along, so damage is found when the copy is read.
    ///
    /// # Safety
    /// Nobody else may be using these two slots, which differ.
    pub unsafe fn copy(&self, from: u32, to: u32) {
        // SAFETY: the caller promises the same.
        unsafe {
            self.histories.copy(from as usize, to as usize);
            self.matrices.copy(from as usize, to as usize);
        }
    }
}
