//! Breaks the backend on purpose, for tests.

use std::ops::Range;

use tandem_model::Delta;

use super::Wgpu;
use super::gpu::bytes;
use super::workspace::side_words;
use crate::reference::plain::Recurrence;
use crate::{Damage, Op, Target};

const MATRIX: usize = Delta::HEAD_DIM * Delta::HEAD_DIM;

/// Some words of a buffer.
type Run<'a> = (&'a wgpu::Buffer, Range<usize>);

impl Wgpu {
    pub(super) fn inflict(&mut self, damage: Damage) {
        match damage {
            Damage::Flip { target, bit } => {
                let runs = self.runs(target);
                let mut word = (bit / 32) as usize % runs.iter().map(|run| run.1.len()).sum::<usize>();
                let found =
                    runs.iter().find(|run| word.checked_sub(run.1.len()).map(|rest| word = rest).is_none());
                let (buffer, at) = found.map(|(buffer, words)| (*buffer, words.start + word)).unwrap();
                self.gpu.write(buffer, at, &[self.fetch(&[(buffer, at..at + 1)])[0] ^ 1 << (bit % 32)]);
            }
            Damage::Replace { op, phase, with } => {
                let stage = &mut self.prepared.as_mut().unwrap().stage;
                stage.replaced.insert((op, phase), with);
                stage.renew(&self.gpu, &self.weights, &[op], phase).unwrap();
            }
        }
    }

    fn fetch(&self, runs: &[Run]) -> Vec<u32> {
        let (gpu, mut end) = (&self.gpu, 0);
        let (host, mut encoder) =
            (gpu.readable(runs.iter().map(|run| run.1.len()).sum()).unwrap(), gpu.encoder());
        for (buffer, words) in runs {
            encoder.copy_buffer_to_buffer(buffer, bytes(words.start), &host, bytes(end), bytes(words.len()));
            end += words.len();
        }
        gpu.read(&host, gpu.submit(encoder.finish()).unwrap(), <[u32]>::to_vec).unwrap()
    }

    fn runs(&self, target: Target) -> Vec<Run<'_>> {
        let stage = &self.prepared.as_ref().unwrap().stage;
        let nth = |n: usize, is: fn(&Op) -> bool| {
            stage.program.ops.iter().enumerate().filter(|op| is(op.1)).nth(n).expect("the program has it")
        };
        let of_heads = |op: usize, page_or_slot: u32, words: Range<usize>| {
            let kept = &stage.workspace.kept[op];
            let records = kept.pieces.iter().flat_map(|piece| piece.0.clone());
            let records = records.map(|head| kept.locate(page_or_slot as usize, head));
            records.map(|(buffer, start)| (buffer, start + words.start..start + words.end)).collect()
        };
        match target {
            Target::Matrix(matrix) => (self.weights.matrices[matrix.0].segments.iter())
                .map(|segment| (&segment.data.buffer, 0..segment.data.buffer.size() as usize / 4))
                .collect(),
            Target::Vector(vector) => vec![(&stage.memory.buffer, stage.workspace.vectors[vector.0].clone())],
            Target::Keys { cache, page } | Target::Values { cache, page } => {
                let (op, Op::Attend(attend)) = nth(cache, |op| matches!(op, Op::Attend(_))) else {
                    unreachable!()
                };
                let first = if matches!(target, Target::Keys { .. }) { 0 } else { side_words(attend) };
                of_heads(op, page, first..first + side_words(attend))
            }
            Target::State { state, slot } | Target::History { state, slot } => {
                let words = if matches!(target, Target::State { .. }) {
                    0..MATRIX
                } else {
                    MATRIX..Recurrence::STATE
                };
                of_heads(nth(state, |op| matches!(op, Op::Recur(_))).0, slot, words)
            }
        }
    }

    #[cfg(test)]
    pub(super) fn inspect_guards(&self) -> bool {
        use super::workspace::GUARD;
        let stage = &self.prepared.as_ref().unwrap().stage;
        let inner = stage.workspace.space.guards.iter().map(|&start| (&stage.memory.buffer, start));
        let kept = stage.workspace.kept.iter().flat_map(|kept| &kept.pieces).map(|piece| &piece.1.buffer);
        let last = kept
            .chain([&stage.memory.buffer])
            .map(|buffer| (buffer, buffer.size() as usize / 4 - GUARD.len()));
        let runs: Vec<_> =
            inner.chain(last).map(|(buffer, start)| (buffer, start..start + GUARD.len())).collect();
        self.fetch(&runs).chunks(GUARD.len()).all(|guard| guard == GUARD)
    }
}
