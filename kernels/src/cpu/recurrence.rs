//! [`Recur`] as two jobs for the pool.
//!
//! A task of the first job convolves one head of queries, keys or values over one sequence's rows. A task of
//! the second runs those rows past one value head's matrix, with a kernel of [`super::delta`].

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tandem_model::Delta;
use tandem_step::{Limits, Phase};

use super::activations::Scaling;
use super::delta::{CHUNK, Rows};
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::{LANES, Simd, enter};
use super::state::{Head, SIZE, State, VECTORS};
use crate::checksum::checksum;
use crate::{Batch, Op, Program, Recur, Result};

/// How many rows ahead inputs are fetched. Rows are too far apart for the hardware to foresee.
const AHEAD: usize = 4;

/// What the DeltaNet operations of a program share. Each is by head, then row.
pub struct Recurrence {
    /// Queries, then keys.
    keys: Region<Head>,
    /// Values, which the results then replace.
    values: Region<Head>,
    /// Decay and beta.
    factors: Region<[f32; 2]>,
    pub runs: Vec<Run>,
}

/// One sequence's rows.
pub struct Run {
    pub rows: Range<usize>,
    pub slot: usize,
    /// The first row's position.
    pub start: usize,
    /// How many of the rows are not guesses.
    pub sure: usize,
}

/// One operation on one batch. Its weights have been checked.
pub struct Request<'a> {
    pub phase: Phase,
    pub input: &'a [f32],
    pub convolution: &'a [f32],
    pub rate: &'a [f32],
    pub bias: &'a [f32],
    pub norm: Scaling<'a>,
}

impl Request<'_> {
    #[inline(always)]
    fn row(&self, heads: Delta, row: usize) -> &[f32] {
        let width = Recur::columns(heads)[3];
        &self.input[row * width..][..width]
    }

    /// The head that starts at `column`. It asks for the same head of a later row.
    #[inline(always)]
    fn head<S: Simd>(&self, simd: S, heads: Delta, row: usize, column: usize) -> &Head {
        let values = &self.row(heads, row)[column..][..SIZE];
        let later = values.as_ptr().wrapping_add(AHEAD * Recur::columns(heads)[3]);
        for line in 0..=VECTORS {
            simd.prefetch(later.wrapping_add(line * LANES).cast());
        }
        &bytemuck::cast_slice(values)[0]
    }
}

/// The heads of each DeltaNet operation, in order.
pub fn shapes(program: &Program) -> impl Iterator<Item = Delta> {
    program.ops.iter().filter_map(|op| if let Op::Recur(recur) = op { Some(recur.heads) } else { None })
}

impl Recurrence {
    pub fn new(arena: &mut Arena, program: &Program, limits: Limits) -> Result<Self> {
        let key_heads = shapes(program).map(|heads| heads.key_heads).max().unwrap_or(0);
        let value_heads = shapes(program).map(|heads| heads.value_heads).max().unwrap_or(0);
        Ok(Self {
            keys: arena.touched(&[(2 * key_heads).saturating_mul(limits.rows).saturating_add(CHUNK)])?,
            values: arena.touched(&[value_heads, limits.rows])?,
            factors: arena.touched(&[value_heads, limits.rows])?,
            runs: Vec::with_capacity(limits.slots),
        })
    }

    /// Takes the batch's sequences, once for all operations.
    pub fn begin(&mut self, batch: &Batch) {
        self.runs.clear();
        self.runs.extend(batch.sequences().map(|(first, sequence, _)| Run {
            rows: first..first + sequence.tokens.len(),
            slot: sequence.slot as usize,
            start: sequence.start as usize,
            sure: sequence.tokens.len() - sequence.guesses as usize,
        }));
    }

    /// Says whether all that it read of the state matched its checksums.
    pub fn run<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        request: &Request,
        state: &mut State,
        output: &mut Region<f32>,
    ) -> bool {
        let (runs, intact) = (self.runs.len(), AtomicBool::new(true));
        let mut each_head = |heads: usize, work: &(dyn Fn(usize, &Run) -> bool + Sync)| {
            pool.run(heads * runs, &|tasks, _| {
                for task in tasks {
                    if !work(task / runs, &self.runs[task % runs]) {
                        intact.store(false, Relaxed);
                    }
                }
            });
        };
        each_head(state.heads.channels() / SIZE, &|head, run| {
            enter!(simd, self.convolve(simd, request, state, head, run))
        });
        each_head(state.heads.value_heads, &|head, run| {
            enter!(simd, self.recur(simd, request, state, head, run, output))
        });
        intact.into_inner()
    }

    /// Where a run's rows of one head start in scratch.
    #[inline(always)]
    fn first(&self, head: usize, run: &Run) -> usize {
        head * self.runs[self.runs.len() - 1].rows.end + run.rows.start
    }

    /// `head` counts through queries, keys and values.
    #[inline(always)]
    fn convolve<S: Simd>(&self, simd: S, request: &Request, state: &State, head: usize, run: &Run) -> bool {
        let heads = state.heads;
        // SAFETY: this head of this sequence is this task's, and a batch has no slot twice.
        let ((stored_history, sum), outputs) = unsafe {
            let outputs = match head.checked_sub(2 * heads.key_heads) {
                Some(head) => self.values.part(self.first(head, run), run.rows.len()),
                None => self.keys.part(self.first(head, run), run.rows.len()),
            };
            (state.histories.open(run.slot, head, run.start == 0), outputs)
        };
        let mut history = *stored_history;
        let intact = checksum(&history) == *sum;
        let stored = &request.convolution.as_chunks::<{ Delta::TAPS }>().0[head * SIZE..][..SIZE];
        let mut taps = [[[0.0; LANES]; VECTORS]; Delta::TAPS];
        for (channel, stored) in stored.iter().enumerate() {
            for (taps, &tap) in taps.iter_mut().zip(stored) {
                taps.as_flattened_mut()[channel] = tap;
            }
        }

        for (row, output) in run.rows.clone().zip(outputs) {
            let (input, mut squares) = (request.head(simd, heads, row, head * SIZE), simd.splat(0.0));
            for vector in 0..VECTORS {
                let mut later = simd.floats(&input[vector]);
                let mut mixed = later * simd.floats(&taps[Delta::TAPS - 1][vector]);
                for (kept, taps) in history.iter_mut().zip(&taps).rev() {
                    later = simd.floats(&std::mem::replace(&mut kept[vector], simd.float_lanes(later)));
                    mixed = simd.fma(later, simd.floats(&taps[vector]), mixed);
                }
                mixed = simd.silu(mixed);
                (output[vector], squares) = (simd.float_lanes(mixed), simd.fma(mixed, mixed, squares));
            }
            if head < 2 * heads.key_heads {
                let length = if head < heads.key_heads { (SIZE as f32).sqrt().recip() } else { 1.0 };
                let scale = length / (simd.sum(squares) + 1e-6).sqrt();
                output.as_flattened_mut().iter_mut().for_each(|value| *value *= scale);
            }
            if row + 1 == run.rows.start + run.sure {
                (*stored_history, *sum) = (history, checksum(&history));
            }
        }
        intact
    }

    #[inline(always)]
    fn recur<S: Simd>(
        &self,
        simd: S,
        request: &Request,
        state: &State,
        head: usize,
        run: &Run,
        output: &Region<f32>,
    ) -> bool {
        let (heads, rows, first) = (state.heads, run.rows.len(), self.first(head, run));
        let [gates, alphas, betas, _] = Recur::columns(heads);
        let [queries, keys] =
            [0, heads.key_heads].map(|kind| &self.keys[self.first(kind + heads.key_head(head), run)..]);
        // SAFETY: this head of this sequence is this task's.
        let (values, factors) = unsafe { (self.values.part(first, rows), self.factors.part(first, rows)) };
        for (row, factors) in run.rows.clone().zip(factors.iter_mut()) {
            let input = request.row(heads, row);
            let alpha = input[alphas + head] + request.bias[head];
            let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
            *factors = [(request.rate[head] * softplus).exp(), 1.0 / (1.0 + (-input[betas + head]).exp())];
        }

        // SAFETY: as above, and a batch has no slot twice.
        let (matrix, sum) = unsafe { state.matrices.open(run.slot, head, run.start == 0) };
        let mut inputs = Rows { queries, keys, factors, values };
        let [before, after] = match request.phase {
            Phase::Prefill => enter!(simd, inputs.in_chunks(simd, matrix, run.start)),
            Phase::Decode => enter!(simd, inputs.one_by_one(simd, matrix, run.sure)),
        };
        let intact = std::mem::replace(sum, after) == before;

        for (row, result) in run.rows.clone().zip(values.iter()) {
            // SAFETY: this head of this row is this task's.
            let output = unsafe { output.part((row * heads.value_heads + head) * SIZE, SIZE) };
            request.norm.apply(simd, result.as_flattened(), output);
            let gates = request.head(simd, heads, row, gates + head * SIZE);
            for (output, gate) in output.as_chunks_mut().0.iter_mut().zip(gates) {
                *output = simd.float_lanes(simd.floats(output) * simd.silu(simd.floats(gate)));
            }
        }
        intact
    }
}
