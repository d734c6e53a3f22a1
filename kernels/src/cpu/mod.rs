//! The CPU backend.
//!
//! `pass` walks the program. `linear`, `attention`, `recurrence` and `routing` cut an operation into tasks for
//! the `pool`. The kernels that the tasks run are written once, over the vectors of `simd`.
//! Each output is computed by one task in a fixed order, so no bit depends on the threads.

mod activations;
mod attention;
mod bandwidth;
mod cache;
mod embedding;
mod flash;
mod formats;
mod linear;
mod memory;
mod multiply;
mod panels;
mod pass;
mod pool;
mod product;
mod recurrence;
mod routing;
mod simd;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use tandem_step::Limits;

use self::formats::is_float;
use self::memory::{Arena, Region};
use self::panels::Panels;
use self::pass::Pass;
use self::pool::Pool;
use self::simd::{Tier, on_tier};
use crate::checksum::checksum;
use crate::{Backend, Batch, Error, Matrix, Op, Output, Parts, Program, Result, Vector};

/// Runs a program on this machine's cores, with the best instructions that they have.
pub struct Cpu {
    tier: Tier,
    pool: Pool,
    arena: Arena,
    weights: Weights,
    pass: Option<Pass>,
    output: Option<Output>,
}

#[derive(Default)]
struct Weights {
    matrices: Vec<Panels>,
    vectors: Vec<StoredVector>,
}

struct StoredVector {
    name: String,
    values: Region<f32>,
    sum: u32,
}

impl Cpu {
    /// `threads` counts the one that submits.
    pub fn new(threads: usize) -> Result<Self> {
        Self::with_tier(Tier::available().next().expect("the portable tier runs anywhere"), threads)
    }

    fn with_tier(tier: Tier, threads: usize) -> Result<Self> {
        let (pool, arena) = (Pool::new(threads)?, Arena::default());
        Ok(Self { tier, pool, arena, weights: Weights::default(), pass: None, output: None })
    }

    /// The bytes a second that so many threads read from RAM. Zero if the threads, or the 256 MiB that they
    /// read, cannot be had.
    pub fn bandwidth(threads: usize) -> f64 {
        let measure = |mut cpu: Self| on_tier!(cpu.tier, |simd| bandwidth::measure(simd, &mut cpu.pool));
        Self::new(threads).and_then(measure).unwrap_or(0.0)
    }
}

impl Backend for Cpu {
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix> {
        self.weights.matrices.push(Panels::new(name, parts, &mut self.arena, &mut self.pool)?);
        Ok(Matrix(self.weights.matrices.len() - 1))
    }

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector> {
        let mut stored = self.arena.untouched(values.len())?;
        stored.copy_from_slice(values);
        self.weights.vectors.push(StoredVector { name: name.into(), values: stored, sum: checksum(values) });
        Ok(Vector(self.weights.vectors.len() - 1))
    }

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        self.pass = Some(Pass::new(program, limits, &self.weights, &mut self.arena, self.pool.threads())?);
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], _taps: &[crate::Tap]) -> Result<()> {
        let pass = self.pass.as_mut().ok_or_else(|| Error::BadStep("no program is prepared".into()))?;
        pass.program.check_input(batch.row_count(), input)?;
        self.output =
            Some(on_tier!(self.tier, |simd| pass.run(simd, &mut self.pool, &self.weights, batch, input)));
        Ok(())
    }

    fn collect(&mut self) -> Result<Output> {
        self.output.take().ok_or_else(|| Error::BadStep("no batch was submitted".into()))
    }

    fn kernels(&self) -> Vec<String> {
        let mut kernels = BTreeSet::new();
        for op in self.pass.iter().flat_map(|pass| &pass.program.ops) {
            match op {
                Op::Recur(_) => {
                    kernels.insert("recurrent DeltaNet, f32 state".into());
                }
                Op::Embed { table, .. } => {
                    kernels.insert(format!("embed {}", self.weights.matrices[table.0].formats[0]));
                }
                Op::Attend(attend) => {
                    kernels.insert(format!("flash attention, f16 heads of {}", attend.heads.size));
                }
                _ => (),
            }
            for (matrix, _) in pass::products(op) {
                let Panels { formats, experts, .. } = &self.weights.matrices[matrix.0];
                let grouped = if *experts > 1 { ", grouped by expert" } else { "" };
                kernels.extend(formats.iter().map(|&format| {
                    format!("{format} x {}{grouped}", if is_float(format) { "f32" } else { "int8" })
                }));
            }
        }
        kernels.into_iter().map(|kernel| format!("{} {kernel}", self.tier.name())).collect()
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        use crate::Target;
        let crate::Damage::Flip { target, .. } = damage else { return };
        match target {
            Target::Matrix(matrix) => self.weights.matrices[matrix.0].corrupt(),
            Target::Vector(vector) => {
                bytemuck::cast_slice_mut::<_, u8>(&mut self.weights.vectors[vector.0].values)[0] ^= 1;
            }
            Target::State { slot, .. } | Target::History { slot, .. } => {
                let history = matches!(target, Target::History { .. });
                self.pass.as_mut().unwrap().states[0].corrupt(slot as usize, history);
            }
            Target::Keys { page, .. } | Target::Values { page, .. } => {
                self.pass.as_mut().unwrap().caches[0].corrupt(page, matches!(target, Target::Values { .. }));
            }
        }
    }

    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        self.arena.guards_intact()
    }
}
