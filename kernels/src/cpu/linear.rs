//! A matrix operation as jobs for the pool: stage the input, then multiply and finish each output.
//!
//! A task is one tile of rows times one panel, or times a gate panel and its up panel. Tasks are numbered
//! panel by panel within a tile, so a thread streams consecutive weights past activations that stay cached.
//! A tile takes only its own expert's panels, so all the experts of a step are one job.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Weights;
use super::activations::{Activations, Input};
use super::formats::opened::Opened;
use super::memory::{Arena, Region};
use super::multiply::{Sums, multiply};
use super::panels::{Panel, Panels};
use super::pool::Pool;
use super::simd::{LANES, Simd, Tier, enter, on_tier};
use crate::{Matrix, Mixture, Op, Program, Result};

/// What becomes of the products.
#[derive(Clone, Copy)]
pub enum Finish<'a> {
    Store {
        bias: Option<&'a [f32]>,
    },
    /// Stores `silu(gate) * up`.
    Gate,
    Add,
}

/// What the matrix operations of a program share.
pub struct Linear {
    pub activations: Activations,
    /// For each thread.
    sums: Region<[Sums; 2]>,
    /// Likewise.
    opened: Region<Opened>,
}

/// The matrices that an operation multiplies by, each with how many times a row meets it.
pub fn products(op: &Op) -> Vec<(Matrix, usize)> {
    match *op {
        Op::Embed { .. } | Op::Attend(_) | Op::Recur(_) | Op::Sum { .. } => Vec::new(),
        Op::Project { matrix, .. }
        | Op::Gate { matrix, .. }
        | Op::Accumulate { matrix, .. }
        | Op::Sample { matrix, .. } => vec![(matrix, 1)],
        Op::Mixture(Mixture { router, ref sets, .. }) => (sets.iter())
            .flat_map(|set| [set.gate_up, set.down].map(|matrix| (matrix, set.choices.len())))
            .chain([(router, 1)])
            .collect(),
    }
}

impl Linear {
    pub fn new(
        arena: &mut Arena,
        program: &Program,
        weights: &Weights,
        rows: usize,
        threads: usize,
    ) -> Result<Self> {
        let uses: Vec<_> = (program.ops.iter().flat_map(products))
            .map(|(matrix, times)| (&weights.matrices[matrix.0], rows.saturating_mul(times)))
            .collect();
        Ok(Self {
            activations: Activations::new(arena, &uses, threads)?,
            sums: arena.touched(&[threads])?,
            opened: arena.touched(&[threads])?,
        })
    }

    /// Says whether all the rows that it normed were finite.
    pub fn stage(&mut self, tier: Tier, pool: &mut Pool, input: &Input) -> bool {
        on_tier!(tier, |simd| self.activations.stage(simd, pool, input))
    }

    /// Multiplies what was staged last. Its results start at row `first_row` of `output`. Says whether the
    /// weights that it read matched their checksums.
    pub fn run<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        matrix: &Panels,
        finish: Finish,
        output: &mut Region<f32>,
        first_row: usize,
    ) -> bool {
        let together = if matches!(finish, Finish::Gate) { 2 } else { 1 };
        let (per_tile, intact) = (matrix.panels.len() / matrix.experts / together, AtomicBool::new(true));
        pool.run(self.activations.tiles() * per_tile, &|tasks, thread| {
            // SAFETY: each thread has its own.
            let (sums, opened) =
                unsafe { (&mut self.sums.part(thread, 1)[0], &mut self.opened.part(thread, 1)[0]) };
            for task in tasks {
                let tile = self.activations.tile(task / per_tile);
                let first = (tile.expert * per_tile + task % per_tile) * together;
                for (panel, sums) in (first..first + together).zip(sums.iter_mut()) {
                    let (lines, checksum) = matrix.lines(panel);
                    if multiply(simd, matrix.panels[panel].format, lines, &tile, opened, sums) != checksum {
                        intact.store(false, Relaxed);
                    }
                }
                enter!(simd, {
                    let panel = &matrix.panels[first];
                    for (row, (sums, ups)) in sums[0].iter().zip(&sums[1]).take(tile.rows).enumerate() {
                        let start = (first_row + tile.first_row + row) * matrix.outputs + panel.outputs.start;
                        // SAFETY: this panel's outputs in this tile's rows are this task's.
                        let output = unsafe { output.part(start, panel.outputs.len()) };
                        // The rows are too far apart for the hardware to foresee the next panel's outputs.
                        for line in [2, 3] {
                            simd.prefetch(output.as_ptr().wrapping_add(line * LANES).cast());
                        }
                        finish.write(simd, [sums, ups], panel, output);
                    }
                });
            }
        });
        intact.into_inner()
    }
}

/// Up to a panel's worth of values, and zeros after them.
#[inline(always)]
fn load<S: Simd>(simd: S, values: &[f32]) -> [S::Floats; 2] {
    if let ([low, high], _) = values.as_chunks() {
        return [simd.floats(low), simd.floats(high)];
    }
    let mut padded = [[0.0; LANES]; 2];
    padded.as_flattened_mut()[..values.len()].copy_from_slice(values);
    [simd.floats(&padded[0]), simd.floats(&padded[1])]
}

impl Finish<'_> {
    /// Writes one row of a panel's outputs.
    #[inline(always)]
    fn write<S: Simd>(
        self,
        simd: S,
        [sums, ups]: [&[[f32; LANES]; 2]; 2],
        panel: &Panel,
        output: &mut [f32],
    ) {
        let [mut low, mut high] = load(simd, sums.as_flattened());
        let added = match self {
            Self::Store { bias } => bias.map(|bias| &bias[panel.outputs.clone()]),
            Self::Add => Some(&*output),
            Self::Gate => {
                (low, high) = (simd.silu(low) * simd.floats(&ups[0]), simd.silu(high) * simd.floats(&ups[1]));
                None
            }
        };
        if let Some(added) = added {
            let added = load(simd, added);
            (low, high) = (low + added[0], high + added[1]);
        }
        if let ([first, second], _) = output.as_chunks_mut() {
            (*first, *second) = (simd.float_lanes(low), simd.float_lanes(high));
        } else {
            output.copy_from_slice(
                &[simd.float_lanes(low), simd.float_lanes(high)].as_flattened()[..output.len()],
            );
        }
    }
}
