//! The host's side of one batch: pinned memory for what goes to the device, and for what comes back.

use std::ops::Range;

use rayon::prelude::*;
use tandem_model::Delta;
use tandem_step::{DECODE_ROWS, Fault, Limits, Phase};

use super::driver::{Address, Event, Gpu, Pinned};
use super::recording::unweigh;
use super::step::{self, Step};
use super::workspace::{Rows, Workspace};
use crate::tap::assemble;
use crate::{Batch, Buffer, Output, Program, Result};

/// Values for taps, beside those of two heads of DeltaNet. More only cost a wait for the device.
const RECORDED_VALUES: usize = 1 << 21;

/// The fewest rows that are worth handing to another thread.
const TASK_ROWS: usize = 256;

/// Copies as much as both sides have. Each comes with the distance between its rows.
fn copy_rows((to, to_pitch): (&mut [f32], usize), (from, from_pitch): (&[f32], usize)) {
    let (rows, width) =
        (to.par_chunks_mut(to_pitch).zip(from.par_chunks(from_pitch)), to_pitch.min(from_pitch));
    rows.with_min_len(TASK_ROWS).for_each(|(to, from)| to[..width].copy_from_slice(&from[..width]));
}

/// Its memory is in use from [`Staging::send`] until `done`.
pub(super) struct Staging {
    step: Pinned,
    input: Pinned,
    output: Pinned,
    results: Pinned,
    offsets: Pinned,
    recorded: Pinned,
    pub done: Event,
    phase: Phase,
    rows: usize,
    /// The log probabilities that each draw asked for.
    pub draws: Vec<Option<u8>>,
    /// Each tap's operation, and where its pieces are among all recorded values.
    pub taps: Vec<(usize, Vec<Range<usize>>)>,
    /// The values that have left `recorded`, and how many more it is to get.
    kept: Vec<f32>,
    awaited: usize,
}

impl Staging {
    pub fn new(gpu: &mut Gpu, program: &Program, workspace: &Workspace, limits: Limits) -> Result<Self> {
        let words = |buffer: Option<Buffer>| {
            buffer.map_or(0, |buffer| limits.rows * workspace.buffers[buffer.0].pitch)
        };
        let recorded = RECORDED_VALUES + workspace.own_logits.width + 12 * Delta::HEAD_DIM * limits.rows;
        Ok(Self {
            step: gpu.pinned(step::most_words(limits))?,
            input: gpu.pinned(words(program.input))?,
            output: gpu.pinned(words(program.output))?,
            results: gpu.pinned(step::DRAWN_WORDS + workspace.ledger.count)?,
            offsets: gpu.pinned(DECODE_ROWS * workspace.logits.width)?,
            recorded: gpu.pinned(recorded)?,
            done: gpu.event()?,
            phase: Phase::Decode,
            rows: 0,
            draws: Vec::with_capacity(DECODE_ROWS),
            taps: Vec::new(),
            kept: Vec::new(),
            awaited: 0,
        })
    }

    /// Queues the copies of a batch and its rows to the device. `exchanges` counts the sums of earlier batches.
    pub fn send(
        &mut self,
        gpu: &Gpu,
        program: &Program,
        workspace: &Workspace,
        batch: &Batch,
        input: &[f32],
        exchanges: u32,
    ) -> Result<()> {
        let (vocab, first) = (workspace.logits.width, self.offsets.address());
        let head = Step { results: self.results.address(), exchanges, ..Step::default() };
        (self.phase, self.rows) = (batch.phase(), batch.row_count());
        self.draws.extend(batch.draws().filter(|_| vocab > 0).map(|draw| draw.sampling.logprobs));
        // SAFETY: this staging was idle, so nothing in the stream uses its memory.
        let (step, padded, offsets) =
            unsafe { (self.step.words(), self.input.words(), self.offsets.words()) };
        for (draw, offsets) in batch.draws().zip(offsets.chunks_mut(vocab.max(1))) {
            if !draw.steering.is_none() {
                draw.steering.offsets(bytemuck::cast_slice_mut(offsets));
            }
        }
        let words = step::encode(batch, head, |draw| first + (4 * draw * vocab) as Address, step);
        if let Some(Rows { values, width, pitch }) = program.input.map(|buffer| workspace.buffers[buffer.0]) {
            copy_rows((bytemuck::cast_slice_mut(padded), pitch), (input, width));
            gpu.copy(values, self.input.address(), 4 * self.rows * pitch)?;
        }
        gpu.copy(workspace.step, self.step.address(), 4 * words)
    }

    /// Where the next piece of tap number `tap` is to be written.
    pub fn room(&mut self, gpu: &Gpu, tap: usize, values: usize) -> Result<Address> {
        if self.awaited + values > self.recorded.len() {
            gpu.synchronize()?;
            self.keep_recorded();
        }
        let (start, address) =
            (self.kept.len() + self.awaited, self.recorded.address() + 4 * self.awaited as Address);
        self.taps[tap].1.push(start..start + values);
        self.awaited += values;
        Ok(address)
    }

    fn keep_recorded(&mut self) {
        // SAFETY: callers have waited for the kernels that record.
        let recorded = unsafe { self.recorded.words() };
        self.kept.extend_from_slice(bytemuck::cast_slice(&recorded[..std::mem::take(&mut self.awaited)]));
    }

    /// Queues the copy of the output rows, after which the batch is done.
    pub fn fetch(&self, gpu: &Gpu, program: &Program, workspace: &Workspace) -> Result<()> {
        if let Some(Rows { values, pitch, .. }) = program.output.map(|buffer| workspace.buffers[buffer.0]) {
            gpu.copy(self.output.address(), values, 4 * self.rows * pitch)?;
        }
        gpu.record(self.done)
    }

    /// What the batch made, once it is done.
    pub fn output(&mut self, program: &Program, workspace: &Workspace) -> Result<Output> {
        self.keep_recorded();
        // SAFETY: the work that used this staging has ended.
        let (results, padded) = unsafe { (self.results.words(), self.output.words()) };
        let (drawn, words) = results.split_at_mut(step::DRAWN_WORDS);
        let mut output = workspace.ledger.read(words)?;
        let drawn = bytemuck::cast_slice::<_, step::Drawn>(drawn).iter().zip(self.draws.drain(..));
        match drawn.map(|(drawn, alternatives)| drawn.sampled(alternatives)).collect() {
            Some(sampled) => output.sampled = sampled,
            None if output.faults.iter().any(|fault| matches!(fault, Fault::NotFinite(_))) => (),
            None => output.faults.push(Fault::NotFinite("output".into())),
        }
        if let Some(Rows { width, pitch, .. }) = program.output.map(|buffer| workspace.buffers[buffer.0]) {
            output.rows = vec![0.0; self.rows * width];
            copy_rows((&mut output.rows, width), (bytemuck::cast_slice(padded), pitch));
        }
        for (op, pieces) in self.taps.drain(..) {
            let recording = assemble(&program.ops[op], pieces.into_iter().map(|piece| &self.kept[piece]));
            unweigh(&program.ops[op], self.phase, output.recordings.push_mut(recording));
        }
        self.kept.clear();
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_from_their_padding() {
        let rows = Vec::from_iter((0..3 * 1001).map(|value| value as f32));
        let (mut padded, mut back) = (vec![-1.0; 4 * 2000], vec![0.0; rows.len()]);
        copy_rows((&mut padded, 4), (&rows, 3));
        assert_eq!(padded[4 * 1000..][..5], [3000.0, 3001.0, 3002.0, -1.0, -1.0]);
        copy_rows((&mut back, 3), (&padded, 4));
        assert_eq!(back, rows);
    }
}
