//! Memory for weights and buffers, cut from large anonymous maps so that huge pages can back it.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use rayon::prelude::*;

use crate::{Error, Result};

/// Before and after every region. It also keeps regions aligned to cache lines.
const GUARD: [u8; 256] = [0xa5; 256];
/// The sizes of maps that regions share. What is left of one is never touched, so it takes no RAM.
const SHARED_MAP: Range<usize> = 4 << 20..256 << 20;

#[derive(Default)]
pub struct Arena {
    map: Option<Arc<MmapRaw>>,
    /// The bytes of `map` that are taken.
    used: usize,
    total: usize,
    #[cfg(test)]
    guards: Vec<Region<u8>>,
}

/// A slice that the tasks of one job may write in disjoint parts.
pub struct Region<T> {
    start: *mut T,
    len: usize,
    _map: Arc<MmapRaw>,
}

// SAFETY: a region owns its elements, which are plain data, and keeps their map alive.
unsafe impl<T: Pod> Send for Region<T> {}
// SAFETY: the only way to write through a shared region is `part`, whose callers rule out races.
unsafe impl<T: Pod> Sync for Region<T> {}

impl Arena {
    /// Zeros, in RAM by the time it returns. The length is the product of `shape`.
    pub fn touched<T: Pod>(&mut self, shape: &[usize]) -> Result<Region<T>> {
        let mut region = self.untouched(shape.iter().fold(1, |len, &size| size.saturating_mul(len)))?;
        bytemuck::cast_slice_mut::<T, u8>(&mut region)
            .par_chunks_mut(SHARED_MAP.start)
            .for_each(|part| part.fill(0));
        Ok(region)
    }

    /// Zeros, for a caller that goes on to write all of them.
    pub fn untouched<T: Pod>(&mut self, len: usize) -> Result<Region<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let span = (bytes.saturating_add(2 * GUARD.len()).checked_next_multiple_of(GUARD.len()))
            .ok_or(Error::OutOfMemory { bytes })?;
        let map = match &self.map {
            Some(map) if map.len() - self.used >= span => map.clone(),
            _ => {
                let shared = self.total.clamp(SHARED_MAP.start, SHARED_MAP.end);
                let map = MmapMut::map_anon(span.max(shared)).or_else(|_| MmapMut::map_anon(span));
                let map = MmapRaw::from(map.map_err(|_| Error::OutOfMemory { bytes })?);
                // Small pages are only slower, so a refusal is no error.
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                self.used = 0;
                self.map.insert(Arc::new(map)).clone()
            }
        };
        let first = map.as_mut_ptr().wrapping_add(self.used);
        (self.used, self.total) = (self.used + span, self.total + span);
        for offset in [0, GUARD.len() + bytes] {
            let mut guard = Region { start: first.wrapping_add(offset), len: GUARD.len(), _map: map.clone() };
            guard.copy_from_slice(&GUARD);
            #[cfg(test)]
            self.guards.push(guard);
        }
        Ok(Region { start: first.wrapping_add(GUARD.len()).cast(), len, _map: map })
    }

    /// The bytes that it has given out, guards included.
    pub fn total(&self) -> usize {
        self.total
    }

    #[cfg(test)]
    pub fn guards_intact(&self) -> bool {
        self.guards.iter().all(|guard| **guard == GUARD)
    }
}

impl<T: Pod> Region<T> {
    /// # Safety
    /// While the result lives, there may be no other reference to its elements, nor to the whole region.
    #[allow(clippy::mut_from_ref, reason = "the caller promises that it is the only borrower")]
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the region, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

impl<T: Pod> Deref for Region<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the arena gave these aligned, initialised bytes to this region alone.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T: Pod> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the region is borrowed exclusively.
        unsafe { self.part(0, self.len) }
    }
}

/// `bit` wraps round at the end.
#[cfg(any(test, feature = "faults"))]
pub fn flip<T: Pod>(values: &mut [T], bit: u64) {
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
    bytes[(bit / 8 % bytes.len() as u64) as usize] ^= 1 << (bit % 8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_on_either_side_breaks_a_guard() {
        for offset in [-1, 7] {
            let mut arena = Arena::default();
            let mut region = arena.touched::<u16>(&[7]).unwrap();
            region.fill(1);
            assert!(arena.guards_intact());
            // SAFETY: the guards lie in the same map, and nothing refers to them now.
            unsafe { region.start.offset(offset).write(1) };
            assert!(!arena.guards_intact());
        }
    }

    #[test]
    fn too_much_is_an_error() {
        for shape in [[1 << 30, 1 << 30], [usize::MAX, 2]] {
            std::assert_matches!(
                Arena::default().touched::<u8>(&shape).map(drop),
                Err(Error::OutOfMemory { .. })
            );
        }
    }
}
