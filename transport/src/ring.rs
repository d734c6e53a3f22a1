//! Two queues of bytes in memory that two threads or processes share, one each way.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::{MmapMut, MmapRaw};
use serde::{Deserialize, Serialize};

use crate::bell::Bell;

/// Small enough to stay in a core's cache.
const QUEUE_BYTES: usize = 1 << 19;
/// The reader may start on one piece while the next is written.
const PIECE_BYTES: usize = QUEUE_BYTES / 8;
pub(crate) const BYTES: usize = 2 * (size_of::<Counters>() + QUEUE_BYTES);

/// An offer to share a ring, which only a process on the same host can take up.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub socket: [u8; 16],
    pub proof: [u8; 16],
}

/// On a cache line of its own, and of its neighbour's, which some processors fetch with it.
#[repr(C, align(128))]
struct Counter(AtomicUsize);

/// What one side has done. Both sides' come first in the memory, and then the bytes that each writes.
#[repr(C)]
struct Counters {
    written: Counter,
    read: Counter,
    wants_bell: Counter,
}

pub(crate) struct Ring {
    memory: Arc<MmapRaw>,
    side: usize,
    pub bell: Arc<Bell>,
    pub medium: &'static str,
}

#[allow(unsafe_code)]
impl Ring {
    /// `memory` starts as zeros, and only this and the other `side` use it.
    pub fn new(memory: Arc<MmapRaw>, side: usize, bell: Bell, medium: &'static str) -> Self {
        assert!(memory.len() >= BYTES && side < 2);
        Self { memory, side, bell: Arc::new(bell), medium }
    }

    /// Both sides of a ring within this process.
    pub fn pair() -> io::Result<[Self; 2]> {
        let (memory, [one, other]) = (Arc::new(MmapRaw::from(MmapMut::map_anon(BYTES)?)), Bell::pair()?);
        Ok([Self::new(memory.clone(), 0, one, "memory"), Self::new(memory, 1, other, "memory")])
    }

    /// This side's, and the other's.
    fn counters(&self) -> [&Counters; 2] {
        // SAFETY: the memory is aligned to a page and long enough, and any bits are valid atomics.
        let both = unsafe { &*self.memory.as_ptr().cast::<[Counters; 2]>() };
        [&both[self.side], &both[1 - self.side]]
    }

    /// The place of `side`'s byte number `index`, and how many of `wanted` bytes can be taken from there at once.
    fn run(&self, side: usize, index: usize, wanted: usize) -> (*mut u8, usize) {
        let bytes = self.memory.as_mut_ptr().wrapping_add(2 * size_of::<Counters>());
        (
            bytes.wrapping_add(side * QUEUE_BYTES + index % QUEUE_BYTES),
            wanted.min(QUEUE_BYTES - index % QUEUE_BYTES).min(PIECE_BYTES),
        )
    }

    /// Writes as many of `bytes` as there is room for in one piece, and returns their number.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        let [own, other] = self.counters();
        let written = own.written.0.load(SeqCst);
        let room = QUEUE_BYTES.saturating_sub(written.wrapping_sub(other.read.0.load(SeqCst)));
        let (place, count) = self.run(self.side, written, bytes.len().min(room));
        // SAFETY: `run` stays within the queue, and the other side reads these bytes only once they are counted.
        unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), count) };
        self.count(&own.written, written, count)
    }

    /// Reads as many of `bytes` as have come in one piece, and returns their number.
    pub fn pull(&mut self, bytes: &mut [u8]) -> usize {
        let [own, other] = self.counters();
        let read = own.read.0.load(SeqCst);
        let waiting = other.written.0.load(SeqCst).wrapping_sub(read);
        let (place, count) = self.run(1 - self.side, read, bytes.len().min(waiting));
        // SAFETY: `run` stays within the queue, and the other side writes here again only once these are counted.
        unsafe { place.copy_to_nonoverlapping(bytes.as_mut_ptr(), count) };
        self.count(&own.read, read, count)
    }

    fn count(&self, counter: &Counter, before: usize, count: usize) -> usize {
        if count > 0 {
            counter.0.store(before.wrapping_add(count), SeqCst);
            let wants_bell = &self.counters()[1].wants_bell.0;
            if wants_bell.load(SeqCst) != 0 && wants_bell.swap(0, SeqCst) != 0 {
                self.bell.ring();
            }
        }
        count
    }

    /// The other side rings when it next moves.
    pub fn ask_for_bell(&self) {
        self.counters()[0].wants_bell.0.store(1, SeqCst);
    }
}
