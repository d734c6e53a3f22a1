//! [`Recur`] as two jobs for the pool. Both phases take a row at a time, so chunks leave no mark on the bits.
//!
//! A task of the first job convolves one head of queries, keys or values over one sequence's rows. A task of
//! the second runs those rows past one value head's state. The state is cut into strips of 32 value elements,
//! which do not depend on each other, so a strip stays in the nearest cache for all the rows. One sweep over
//! it decays it, adds a row's update, and takes its products with that row's query and the next row's key.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tandem_model::Delta;
use tandem_step::Limits;

use super::activations::Scaling;
use super::memory::{Arena, Region};
use super::multiply::stream;
use super::pool::Pool;
use super::simd::{LANES, Simd, enter};
use crate::checksum::checksum;
use crate::{Batch, Op, Program, Recur, Result};

const SIZE: usize = Delta::HEAD_DIM;
const VECTORS: usize = SIZE / LANES;
const STRIP_VECTORS: usize = 2;
/// How many rows ahead inputs are fetched. Rows are too far apart for the hardware to foresee.
const AHEAD: usize = 4;

type Head = [[f32; LANES]; VECTORS];
/// A strip's share of a head.
type Piece = [[f32; LANES]; STRIP_VECTORS];
/// One piece for each key element.
type Strip = [Piece; SIZE];

/// Something that each head of each slot keeps from step to step, with its checksum.
struct Kept<T> {
    values: Region<T>,
    sums: Region<u32>,
}

/// What one operation keeps.
pub struct State {
    heads: Delta,
    /// The convolution's last inputs, oldest first.
    histories: Kept<[Head; Delta::TAPS - 1]>,
    strips: Kept<Strip>,
}

/// What the DeltaNet operations of a program share. Each is by head, then row.
pub struct Recurrence {
    /// Queries, then keys.
    keys: Region<Head>,
    /// Values, which the results then replace.
    values: Region<Head>,
    /// Decay and beta.
    factors: Region<[f32; 2]>,
    runs: Vec<Run>,
}

/// One sequence's rows.
struct Run {
    rows: Range<usize>,
    slot: usize,
    fresh: bool,
}

/// One operation on one batch. Its weights have been checked.
pub struct Request<'a> {
    pub input: &'a [f32],
    pub convolution: &'a [f32],
    pub rate: &'a [f32],
    pub bias: &'a [f32],
    pub norm: Scaling<'a>,
}

impl<T: bytemuck::Pod> Kept<T> {
    fn new(arena: &mut Arena, shape: &[usize]) -> Result<Self> {
        Ok(Self { values: arena.touched(shape)?, sums: arena.touched(shape)? })
    }

    /// Zeros it first if `fresh`.
    ///
    /// # Safety
    /// Nobody else may be using this index.
    #[allow(clippy::mut_from_ref, reason = "the caller promises that it is the only borrower")]
    #[inline(always)]
    unsafe fn open(&self, index: usize, fresh: bool) -> (&mut T, &mut u32) {
        // SAFETY: the caller has both to itself.
        let (value, sum) = unsafe { (&mut self.values.part(index, 1)[0], &mut self.sums.part(index, 1)[0]) };
        if fresh {
            bytemuck::write_zeroes(value);
            *sum = 0;
        }
        (value, sum)
    }
}

impl State {
    pub fn new(arena: &mut Arena, heads: Delta, slots: usize) -> Result<Self> {
        Ok(Self {
            heads,
            histories: Kept::new(arena, &[slots, heads.channels() / SIZE])?,
            strips: Kept::new(arena, &[slots, heads.value_heads, VECTORS / STRIP_VECTORS])?,
        })
    }

    #[cfg(any(test, feature = "faults"))]
    pub fn corrupt(&mut self, slot: usize, history: bool) {
        let value = if history {
            &mut self.histories.values[slot * self.heads.channels() / SIZE][0][0][0]
        } else {
            &mut self.strips.values[slot * self.heads.value_heads * VECTORS / STRIP_VECTORS][0][0][0]
        };
        *value = f32::from_bits(value.to_bits() ^ 1);
    }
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
            keys: arena.touched(&[2 * key_heads, limits.rows])?,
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
            fresh: sequence.start == 0,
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
        let ((history, sum), outputs) = unsafe {
            let outputs = match head.checked_sub(2 * heads.key_heads) {
                Some(head) => self.values.part(self.first(head, run), run.rows.len()),
                None => self.keys.part(self.first(head, run), run.rows.len()),
            };
            (state.histories.open(run.slot * heads.channels() / SIZE + head, run.fresh), outputs)
        };
        let intact = checksum(history) == *sum;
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
        }
        *sum = checksum(history);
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
        let [queries, keys] = [0, heads.key_heads]
            .map(|kind| &self.keys[self.first(kind + heads.key_head(head), run)..][..rows]);
        // SAFETY: this head of this sequence is this task's.
        let (values, factors) = unsafe { (self.values.part(first, rows), self.factors.part(first, rows)) };
        for (row, factors) in run.rows.clone().zip(factors.iter_mut()) {
            let input = request.row(heads, row);
            let alpha = input[alphas + head] + request.bias[head];
            let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
            *factors = [(request.rate[head] * softplus).exp(), 1.0 / (1.0 + (-input[betas + head]).exp())];
        }

        let (strips, mut intact) = (VECTORS / STRIP_VECTORS, true);
        for index in 0..strips {
            // SAFETY: as above, and a batch has no slot twice.
            let (strip, sum) = unsafe {
                state.strips.open((run.slot * heads.value_heads + head) * strips + index, run.fresh)
            };
            let (mut recalled, found) = recall(simd, strip, &keys[0]);
            intact &= found == *sum;
            for (row, (value, &[decay, beta])) in values.iter_mut().zip(factors.iter()).enumerate() {
                let (piece, decay): (&mut Piece, _) =
                    (&mut value.as_chunks_mut().0[index], simd.splat(decay));
                let mut change = recalled;
                for (change, value) in change.iter_mut().zip(piece.iter()) {
                    *change = simd.splat(beta) * (simd.floats(value) - decay * *change);
                }
                let next = &keys[(row + 1).min(rows - 1)];
                recalled = update(simd, strip, decay, change, [&keys[row], &queries[row], next], piece);
            }
            *sum = checksum(strip);
        }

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

/// `key · strip`, and the strip's checksum.
#[inline(always)]
fn recall<S: Simd>(simd: S, strip: &Strip, key: &Head) -> ([S::Floats; STRIP_VECTORS], u32) {
    let (mut recalled, mut checksum) = ([simd.splat(0.0); STRIP_VECTORS], simd.splat_word(0));
    for (piece, &key) in strip.iter().zip(key.as_flattened()) {
        stream(simd, bytemuck::cast_slice(piece), &mut checksum);
        for (recalled, state) in recalled.iter_mut().zip(piece) {
            *recalled = simd.fma(simd.splat(key), simd.floats(state), *recalled);
        }
    }
    (recalled, simd.sum_words(checksum))
}

/// Makes the strip `decay * strip + outer(key, change)`, and `result` its product with `query`. Returns the
/// bits that [`recall`] would for `next`.
#[inline(always)]
fn update<S: Simd>(
    simd: S,
    strip: &mut Strip,
    decay: S::Floats,
    change: [S::Floats; STRIP_VECTORS],
    heads: [&Head; 3],
    result: &mut Piece,
) -> [S::Floats; STRIP_VECTORS] {
    let [key, query, next] = heads.map(|head| head.as_flattened());
    let [mut answered, mut recalled] = [[simd.splat(0.0); STRIP_VECTORS]; 2];
    for (element, piece) in strip.iter_mut().enumerate() {
        for (vector, stored) in piece.iter_mut().enumerate() {
            let state = simd.fma(simd.splat(key[element]), change[vector], decay * simd.floats(stored));
            *stored = simd.float_lanes(state);
            answered[vector] = simd.fma(simd.splat(query[element]), state, answered[vector]);
            recalled[vector] = simd.fma(simd.splat(next[element]), state, recalled[vector]);
        }
    }
    for (result, answered) in result.iter_mut().zip(answered) {
        *result = simd.float_lanes(answered);
    }
    recalled
}
