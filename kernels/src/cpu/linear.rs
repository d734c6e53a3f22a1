//! A matrix operation as jobs for the pool: stage the input, then multiply and finish each output.
//!
//! A task is one tile of rows times one panel, or times a gate panel and its up panel. Tasks are numbered
//! panel by panel within a tile, so a thread streams consecutive weights past activations that stay cached.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::activations::{Activations, Input, Tile};
use super::memory::{Arena, Region};
use super::multiply::{Sums, multiply};
use super::panels::{PANEL_ROWS, Panel, Panels};
use super::pool::Pool;
use super::simd::{LANES, Simd, enter};
use crate::Result;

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
    activations: Activations,
    /// For each thread.
    sums: Region<[Sums; 2]>,
}

impl Linear {
    pub fn new(arena: &mut Arena, rows: usize, columns: usize, threads: usize) -> Result<Self> {
        Ok(Self {
            activations: Activations::new(arena, rows, columns, threads)?,
            sums: arena.touched(&[threads])?,
        })
    }

    pub fn stage<S: Simd>(&mut self, simd: S, pool: &mut Pool, input: &Input) {
        self.activations.stage(simd, pool, input);
    }

    /// Multiplies what was staged last. Says whether the weights matched their checksums.
    pub fn run<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        matrix: &Panels,
        finish: Finish,
        output: &mut Region<f32>,
    ) -> bool {
        let together = if matches!(finish, Finish::Gate) { 2 } else { 1 };
        let (per_tile, intact) = (matrix.panels.len() / together, AtomicBool::new(true));
        pool.run(self.activations.tiles() * per_tile, &|tasks, thread| {
            // SAFETY: each thread has its own sums.
            let sums = unsafe { &mut self.sums.part(thread, 1)[0] };
            for task in tasks {
                let (tile, first) = (self.activations.tile(task / per_tile), task % per_tile * together);
                for (panel, sums) in (first..first + together).zip(sums.iter_mut()) {
                    let (lines, checksum) = matrix.lines(panel);
                    if multiply(simd, matrix.panels[panel].format, lines, &tile, sums) != checksum {
                        intact.store(false, Relaxed);
                    }
                }
                // SAFETY: this panel's outputs in this tile's rows are this task's.
                enter!(simd, unsafe {
                    finish.write(simd, sums, &tile, &matrix.panels[first], matrix.outputs, output)
                });
            }
        });
        intact.into_inner()
    }
}

impl Finish<'_> {
    /// # Safety
    /// Nobody else may refer to the panel's outputs in the tile's rows.
    #[inline(always)]
    unsafe fn write<S: Simd>(
        self,
        simd: S,
        sums: &[Sums; 2],
        tile: &Tile,
        panel: &Panel,
        width: usize,
        output: &Region<f32>,
    ) {
        for (row, (sums, ups)) in sums[0].iter().zip(&sums[1]).take(tile.rows).enumerate() {
            // SAFETY: the caller has these outputs to itself.
            let output = unsafe {
                output.part((tile.first_row + row) * width + panel.outputs.start, panel.outputs.len())
            };
            let first = panel.outputs.start;
            // The same call twice, so that a whole panel gets code of a fixed length.
            match <&mut [f32; PANEL_ROWS]>::try_from(&mut *output) {
                Ok(whole) => self.write_row(simd, sums, ups, first, whole),
                Err(_) => self.write_row(simd, sums, ups, first, output),
            }
        }
    }

    #[inline(always)]
    fn write_row<S: Simd>(
        self,
        simd: S,
        sums: &[[f32; LANES]; 2],
        ups: &[[f32; LANES]; 2],
        first: usize,
        output: &mut [f32],
    ) {
        let (mut values, len) = (*sums, output.len());
        let added = match self {
            Self::Store { bias } => bias.map(|bias| &bias[first..][..len]),
            Self::Add => Some(&*output),
            Self::Gate => {
                for (value, up) in values.iter_mut().zip(ups) {
                    *value = simd.float_lanes(simd.silu(simd.floats(value)) * simd.floats(up));
                }
                None
            }
        };
        if let Some(added) = added {
            values.as_flattened_mut().iter_mut().zip(added).for_each(|(value, added)| *value += added);
        }
        output.copy_from_slice(&values.as_flattened()[..len]);
    }
}
