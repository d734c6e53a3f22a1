//! The CPU backend.
//!
//! `pass` walks the program, and gives each operation to `fast` or to `plain`. For the first, `linear`, `attention`,
//! `recurrence` and `routing` cut it into tasks for the `pool`, whose kernels are written once, over `simd`.
//! Each output is computed by one task in a fixed order, so no bit depends on the threads.

mod activations;
mod attention;
mod bandwidth;
mod cache;
mod delta;
mod embedding;
mod experts;
mod fast;
mod flash;
mod formats;
mod linear;
mod memory;
mod multiply;
mod panels;
mod pass;
mod plain;
mod pool;
mod product;
mod recurrence;
mod routing;
mod scratch;
mod simd;
mod sizes;
mod state;
mod taps;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::{BTreeSet, HashMap, HashSet};

use tandem_step::{Limits, Phase};

use self::linear::Linear;
use self::memory::{Arena, Region};
use self::panels::Panels;
use self::pool::Pool;
use self::scratch::Scratch;
use self::simd::{Tier, on_tier};
use crate::checksum::checksum;
use crate::{Backend, Batch, Error, Matrix, Op, Output, Parts, Peers, Program, Result, Tap, Vector};

/// Runs a program on this machine's cores, with the best instructions that they have.
pub struct Cpu {
    tier: Tier,
    pool: Pool,
    arena: Arena,
    weights: Weights,
    peers: Option<Box<dyn Peers>>,
    prepared: Option<Prepared>,
    output: Option<Output>,
}

struct Prepared {
    program: Program,
    scratch: Scratch,
    linear: Linear,
    /// By operation and phase, those that plain code runs.
    plain: HashSet<(usize, Phase)>,
    /// Likewise, what fast kernels compute in place of the program's own. Only tests put anything here.
    replaced: HashMap<(usize, Phase), Op>,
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
        Ok(Self { tier, pool, arena, weights: Weights::default(), peers: None, prepared: None, output: None })
    }

    /// The bytes a second that so many threads read from RAM. Zero if the threads, or the 256 MiB that they
    /// read, cannot be had.
    pub fn bandwidth(threads: usize) -> f64 {
        let measure = |mut cpu: Self| on_tier!(cpu.tier, |simd| bandwidth::measure(simd, &mut cpu.pool));
        Self::new(threads).and_then(measure).unwrap_or(0.0)
    }
}

fn unprepared() -> Error {
    Error::BadStep("no program is prepared".into())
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

    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()> {
        self.peers = Some(peers);
        Ok(())
    }

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        if let Some(peers) = &mut self.peers {
            crate::peers::hear(&mut **peers, &[])?;
        }
        let (arena, threads) = (&mut self.arena, self.pool.threads());
        let scratch = Scratch::new(&program, limits, &self.weights, arena, threads)?;
        let linear = Linear::new(arena, &program, &self.weights, limits.rows, threads)?;
        self.prepared =
            Some(Prepared { program, scratch, linear, plain: HashSet::new(), replaced: HashMap::new() });
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()> {
        let prepared = self.prepared.as_mut().ok_or_else(unprepared)?;
        prepared.program.check_input(batch.row_count(), input)?;
        let device = (self.tier, &mut self.pool, &self.weights);
        self.output = Some(prepared.run(device, self.peers.as_mut(), batch, input, taps)?);
        Ok(())
    }

    fn collect(&mut self) -> Result<Output> {
        self.output.take().ok_or_else(|| Error::BadStep("no batch was submitted".into()))
    }

    fn kernels(&self) -> Vec<String> {
        let ops = 0..self.prepared.as_ref().map_or(0, |prepared| prepared.program.ops.len());
        let names = ops.flat_map(|op| [Phase::Prefill, Phase::Decode].map(|phase| self.kernel(op, phase, 2)));
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn kernel(&self, op: usize, phase: Phase, rows: usize) -> String {
        let Prepared { program, plain, .. } = self.prepared.as_ref().expect("operations come with a program");
        let (code, rows) = if plain.contains(&(op, phase)) { ("plain", 0) } else { (self.tier.name(), rows) };
        format!("{code} {}", fast::name(&program.ops[op], &self.weights, phase, rows))
    }

    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()> {
        self.prepared.as_mut().ok_or_else(unprepared)?.plain.extend(ops.iter().map(|&op| (op, phase)));
        Ok(())
    }

    fn rounds_to_bytes(&self) -> bool {
        true
    }

    fn allocated(&self) -> u64 {
        self.arena.total() as u64
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        use crate::{Damage, Target};
        let Prepared { scratch, replaced, .. } = self.prepared.as_mut().expect("only a program is damaged");
        match damage {
            Damage::Replace { op, phase, with } => _ = replaced.insert((op, phase), with),
            Damage::Flip { target, bit } => match target {
                Target::Matrix(matrix) => self.weights.matrices[matrix.0].flip(bit),
                Target::Vector(vector) => memory::flip(&mut self.weights.vectors[vector.0].values, bit),
                Target::Keys { cache, page } => scratch.caches[cache].flip(page, 0, bit),
                Target::Values { cache, page } => scratch.caches[cache].flip(page, 1, bit),
                Target::State { state, slot } => scratch.states[state].matrices.flip(slot, bit),
                Target::History { state, slot } => scratch.states[state].histories.flip(slot, bit),
            },
        }
    }

    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        self.arena.guards_intact()
    }
}
