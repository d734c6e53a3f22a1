//! Where everything but the matrices lies. One buffer has the tables, the step, the vectors, the verdict and all
//! rows, and ends in scratch that each operation uses in its own way. Caches and states have buffers of their own.

use std::ops::Range;

use tandem_model::Delta;
use tandem_step::{DECODE_ROWS, Fault, KvType, Limits, PAGE_TOKENS};

use super::gpu::{Bound, Gpu};
use super::shaders::Data;
use super::weights::{UNIT, Weights};
use super::{step, tables};
use crate::checksum::checksum;
use crate::reference::plain::Recurrence;
use crate::{Attend, Error, Op, Output, Program, Result};

/// The words that follow whatever kernels write, and that none may change.
pub(super) const GUARD: &[u32] = &[0xffc0_dead; if cfg!(test) { 256 } else { 0 }];
/// The most experts, with the shared one.
const EXPERTS: usize = 1025;
/// A tapped head's key, value and part.
const TAPPED: usize = 3 * 256 + 4;

/// Hands out addresses.
#[derive(Clone, Default)]
pub(super) struct Space {
    pub end: usize,
    pub guards: Vec<usize>,
}

/// Rows that products read, as `device/operand.wgsl` writes them.
#[derive(Clone, Copy, Default)]
pub(super) struct Operand {
    pub values: usize,
    pub packed: usize,
    pub width: usize,
    pub pitch: usize,
}

impl Space {
    pub fn take(&mut self, words: usize) -> usize {
        let start = self.end.next_multiple_of(32);
        self.end = start + words;
        start
    }

    fn guarded(&mut self, words: usize) -> usize {
        let start = self.take(words);
        self.guards.push(self.end);
        self.end += GUARD.len();
        start
    }

    /// Each row has `each` entries.
    pub fn operand(&mut self, rows: usize, each: usize, width: usize) -> Operand {
        let pitch = width.next_multiple_of(UNIT);
        let packed = self.guarded(rows.min(DECODE_ROWS) * each * pitch / 32 * 20);
        Operand { values: self.guarded(rows * each * pitch), packed, width, pitch }
    }
}

/// An operation's cache or state, cut between heads so that a binding holds each piece.
#[derive(Default)]
pub(super) struct Kept {
    /// The words of one head in one page or slot.
    pub record: usize,
    pub pieces: Vec<(Range<usize>, Bound)>,
}

/// The words of one head's keys in one page, or of its values.
pub(super) fn side_words(attend: &Attend) -> usize {
    PAGE_TOKENS * attend.heads.size / if attend.kv == KvType::Q8 { 4 } else { 2 }
}

impl Kept {
    fn new(gpu: &Gpu, op: &Op, limits: Limits) -> Result<Self> {
        let (name, heads, count, record) = match op {
            Op::Attend(attend) => {
                let extras = PAGE_TOKENS * if attend.kv == KvType::Q8 { 3 } else { 1 };
                (&attend.name, attend.heads.kv, limits.pages, 2 * side_words(attend) + extras)
            }
            Op::Recur(recur) => {
                (&recur.name, recur.heads.value_heads, limits.slots + limits.snapshots, Recurrence::STATE + 4)
            }
            _ => return Ok(Self::default()),
        };
        let most = ((gpu.piece_words - GUARD.len()) / (count * record)).max(1);
        if count * record + GUARD.len() > gpu.binding_words {
            return Err(too_large(gpu, &format!("a head of {name}"), count * record, "lower --context"));
        }
        let piece = |first: usize| {
            let heads = first..heads.min(first + most);
            let words = heads.len() * count * record;
            let data = gpu.bound(Data::Kept, words + GUARD.len())?;
            gpu.write(&data.buffer, words, GUARD);
            Ok((heads, data))
        };
        Ok(Self { record, pieces: (0..heads).step_by(most).map(piece).collect::<Result<_>>()? })
    }

    /// The buffer that has a head's record, and its place there.
    pub fn locate(&self, page_or_slot: usize, head: usize) -> (&wgpu::Buffer, usize) {
        let (heads, data) =
            self.pieces.iter().find(|piece| piece.0.contains(&head)).expect("it has the head");
        (&data.buffer, (page_or_slot * heads.len() + head - heads.start) * self.record)
    }
}

fn too_large(gpu: &Gpu, what: &str, words: usize, advice: &str) -> Error {
    let [needed, most] = [words, gpu.binding_words].map(|words| words.div_ceil(1 << 18));
    Error::Unavailable(format!(
        "{what} needs {needed} MiB in one buffer, and this device allows {most}; {advice}"
    ))
}

/// The words in which kernels report on a step. Each is zero when it starts.
#[derive(Clone, Copy)]
pub(super) enum Word {
    InputSum,
    RowsSum,
    /// The rest are set by a fault.
    Matrix(usize),
    /// The first is the tables.
    Vector(usize),
    Kept(usize),
    /// What this operation reads is not finite. After the last come the output rows.
    Alarm(usize),
}

pub(super) struct Workspace {
    pub limits: Limits,
    pub vectors: Vec<Range<usize>>,
    /// Where the tables and each vector start and end, with their checksums.
    pub bounds: usize,
    pub ledger: Range<usize>,
    /// What each word from [`Word::Matrix`] on means.
    faults: Vec<Option<Fault>>,
    firsts: [usize; 3],
    pub buffers: Vec<usize>,
    pub operands: Vec<Operand>,
    /// How many entries each expert has.
    pub counts: usize,
    pub tapped: usize,
    pub last_sampled: usize,
    /// By operation.
    pub kept: Vec<Kept>,
    /// Its end is where scratch starts.
    pub space: Space,
}

/// With its negated checksum, in whole quads.
fn balanced(words: &[u32]) -> Vec<u32> {
    let mut all = words.to_vec();
    all.resize(words.len().next_multiple_of(4), 0);
    all.extend([checksum(words).wrapping_neg(), 0, 0, 0]);
    all
}

impl Workspace {
    pub fn new(gpu: &Gpu, weights: &Weights, program: &Program, limits: Limits) -> Result<Self> {
        const { assert!(Delta::HEAD_DIM == 128 && Delta::TAPS == 4, "`device/delta.wgsl` counts on these") };
        let mut space =
            Space { end: step::START + step::most_words(limits, &program.rope), guards: Vec::new() };
        let vectors = (weights.vectors.iter().map(|(_, values)| values.len()))
            .map(|length| (space.take(length.next_multiple_of(4) + 4), length))
            .map(|(start, length)| start..start + length)
            .collect();
        let bounds = space.take(2 * weights.vectors.len() + 2);

        let of_vectors =
            ["the formats' tables"].into_iter().chain(weights.vectors.iter().map(|vector| &*vector.0));
        let names = weights.matrices.iter().map(|matrix| &*matrix.name).chain(of_vectors);
        let mut faults: Vec<_> = names.map(|name| Some(Fault::Weights(name.into()))).collect();
        let firsts = [weights.matrices.len(), faults.len(), faults.len() + program.ops.len()];
        faults.extend(program.ops.iter().map(|op| match op {
            Op::Attend(attend) => Some(Fault::Cache(attend.name.clone())),
            Op::Recur(recur) => Some(Fault::State(recur.name.clone())),
            _ => None,
        }));
        faults.iter_mut().filter(|_| !program.checked).for_each(|fault| *fault = None);
        let suspects = program.suspects(|matrix| &weights.matrices[matrix.0].name);
        faults.extend(suspects.into_iter().map(|suspect| Some(Fault::NotFinite(suspect))));
        let ledger = space.guarded(2 + faults.len());

        Ok(Self {
            limits,
            vectors,
            bounds,
            ledger: ledger..ledger + 2 + faults.len(),
            faults,
            firsts,
            buffers: program.buffers.iter().map(|width| space.guarded(limits.rows * width)).collect(),
            operands: program.operands.iter().map(|&width| space.operand(limits.rows, 1, width)).collect(),
            counts: space.guarded(EXPERTS),
            last_sampled: space.guarded(limits.slots),
            tapped: space.guarded(TAPPED),
            kept: program.ops.iter().map(|op| Kept::new(gpu, op, limits)).collect::<Result<_>>()?,
            space,
        })
    }

    /// Makes the buffer, with scratch up to `end`.
    pub fn allocate(&self, gpu: &Gpu, weights: &Weights, end: usize) -> Result<Bound> {
        let words = (end + GUARD.len()).next_multiple_of(4);
        if words > gpu.binding_words {
            return Err(too_large(gpu, "a step of this model", words, "use another device"));
        }
        let (memory, tables) = (gpu.bound(Data::None, words)?, tables::words());
        let vectors = weights.vectors.iter().zip(&self.vectors);
        let vectors = vectors.map(|((_, values), place)| (place.start, bytemuck::cast_slice(values)));
        let (mut image, mut bounds) = (vec![0; self.bounds], Vec::new());
        for (start, words) in [(0, &tables[..])].into_iter().chain(vectors) {
            let words = balanced(words);
            image[start..][..words.len()].copy_from_slice(&words);
            bounds.extend([start as u32, (start + words.len()) as u32]);
        }
        gpu.write(&memory.buffer, 0, &[image, bounds].concat());
        for &guard in self.space.guards.iter().chain([&(words - GUARD.len())]) {
            gpu.write(&memory.buffer, guard, GUARD);
        }
        gpu.flush().map(|()| memory)
    }

    pub fn address(&self, word: Word) -> usize {
        self.ledger.start
            + match word {
                Word::InputSum => 0,
                Word::RowsSum => 1,
                Word::Matrix(index) => 2 + index,
                Word::Vector(index) => 2 + self.firsts[0] + index,
                Word::Kept(op) => 2 + self.firsts[1] + op,
                Word::Alarm(op) => 2 + self.firsts[2] + op,
            }
    }

    /// What a step's ledger says.
    pub fn verdict(&self, ledger: &[u32]) -> Output {
        let set = self.faults.iter().zip(&ledger[2..]).filter(|(_, word)| **word != 0);
        let mut faults: Vec<Fault> = set.filter_map(|(fault, _)| fault.clone()).collect();
        // Each later layer has its alarm too.
        faults.dedup_by(|_, earlier| matches!(earlier, Fault::NotFinite(_)));
        Output { faults, input_sum: ledger[0], rows_sum: ledger[1], ..Output::default() }
    }
}
