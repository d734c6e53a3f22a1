//! The CUDA backend. It needs NVIDIA's driver and NVRTC at run time, and nothing at build time.

mod arguments;
mod codebooks;
#[cfg(any(test, feature = "faults"))]
mod damage;
mod driver;
mod launches;
mod ledger;
mod nvrtc;
mod packing;
mod prepared;
mod ranks;
mod recording;
mod sizes;
mod staging;
mod step;
#[cfg(test)]
mod tests;
mod tiling;
mod weights;
mod workspace;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use driver::Gpu;
use launches::Pass;
use nvrtc::Nvrtc;
use prepared::{Prepared, QUEUE_DEPTH, out_of_turn};
use ranks::Route;
use tandem_step::{Limits, Phase};
use tiling::Kernel;
use weights::Weights;

use crate::{Backend, Batch, Matrix, Op, Output, Parts, Peers, Probe, Program, Result, Tap, Vector};

/// For compiled kernels, graphs, and the rounding of allocations to pages.
const RESERVE: u64 = 512 << 20;

pub struct Cuda {
    /// First, so that it is dropped first: that ends NCCL's kernels, which the device would wait for.
    prepared: Option<Prepared>,
    gpu: Gpu,
    weights: Weights,
    peers: Option<Box<dyn Peers>>,
    /// The routes between ranks that may be tried.
    routes: &'static [Route],
}

// SAFETY: the driver's handles belong to no thread, and each method binds the context to the one that calls it.
unsafe impl Send for Cuda {}

impl Cuda {
    /// The devices that the driver lists, whether or not they can be used.
    pub fn count() -> Result<usize> {
        driver::device_count()
    }

    pub fn new(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        Nvrtc::get()?;
        Ok(Self { gpu, weights: Weights::default(), prepared: None, peers: None, routes: Route::ALL })
    }

    fn tier(&self, kernel: &Kernel) -> &'static str {
        match (kernel.plain, self.gpu.target.hopper) {
            (true, _) => "portable",
            (false, true) => "Hopper",
            (false, false) => "sm_80",
        }
    }

    pub fn uuid(&self) -> Result<String> {
        self.gpu.uuid()
    }

    pub(crate) fn probe(mut self) -> Result<Probe> {
        const COPIES: usize = 8;
        let gpu = &mut self.gpu;
        let free = gpu.free_bytes()?;
        let bytes = (free / 4).min(128 << 20);
        let (from, to) = (gpu.zeroed(bytes)?, gpu.zeroed(bytes)?);
        gpu.copy(to, from, bytes).and_then(|()| gpu.synchronize())?;
        let start = Instant::now();
        (0..COPIES).try_for_each(|_| gpu.copy(to, from, bytes)).and_then(|()| gpu.synchronize())?;
        let bandwidth = (2 * COPIES * bytes) as f64 / start.elapsed().as_secs_f64();
        let probe = Self::describe(gpu.target.architecture, gpu.target.processors, free as u64, bandwidth);
        Ok(Probe { description: gpu.name()?, memory_pool: gpu.uuid()?, hardware: gpu.uuid()?, ..probe })
    }
}

impl Backend for Cuda {
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix> {
        self.gpu.bind()?;
        self.weights.load_matrix(&mut self.gpu, name, parts)?;
        Ok(Matrix(self.weights.matrices.len() - 1))
    }

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector> {
        self.gpu.bind()?;
        self.weights.load_vector(&mut self.gpu, name, values)?;
        Ok(Vector(self.weights.vectors.len() - 1))
    }

    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()> {
        self.peers = Some(peers);
        Ok(())
    }

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        let Self { gpu, weights, peers, routes, .. } = self;
        gpu.bind()?;
        gpu.target.checked = program.checked;
        weights.finish_loading();
        self.prepared = Some(Prepared::new(gpu, weights, program, limits, peers.take(), routes)?);
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()> {
        self.gpu.bind()?;
        self.prepared.as_mut().ok_or_else(out_of_turn)?.submit(&self.gpu, &self.weights, batch, input, taps)
    }

    fn collect(&mut self) -> Result<Output> {
        self.gpu.bind()?;
        self.prepared.as_mut().ok_or_else(out_of_turn)?.collect(&self.gpu)
    }

    fn queue_depth(&self) -> usize {
        QUEUE_DEPTH
    }

    fn kernels(&self) -> Vec<String> {
        let kernels = self.prepared.iter().flat_map(|prepared| &prepared.passes).flat_map(Pass::kernels);
        kernels
            .map(|kernel| format!("{} {}", self.tier(kernel), kernel.summary()))
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// The tier and the kernels, with a hash of what they were compiled for.
    fn kernel(&self, op: usize, phase: Phase, rows: usize) -> String {
        let Some(prepared) = &self.prepared else { return String::new() };
        if let (Op::Sum { .. }, Some(ranks)) = (&prepared.program.ops[op], &prepared.ranks) {
            return format!(
                "sum through {}",
                if phase == Phase::Decode { ranks.decode } else { ranks.prefill }
            );
        }
        let kernels: Vec<_> =
            launches::kernels(&prepared.pass(phase, rows).parts[Pass::part_of(op)]).collect();
        let (mut names, mut hash) =
            (Vec::from_iter(kernels.iter().map(|kernel| kernel.summary())), DefaultHasher::new());
        kernels.iter().for_each(|kernel| kernel.identity().hash(&mut hash));
        names.dedup();
        let tier =
            if prepared.substitutes.plain.contains(&(op, phase)) { "plain" } else { self.tier(kernels[0]) };
        format!("{tier} {} #{:06x}", names.join(", "), hash.finish() >> 40)
    }

    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()> {
        let prepared = self.prepared.as_mut().ok_or_else(out_of_turn)?;
        prepared.substitutes.plain.extend(ops.iter().map(|&op| (op, phase)));
        prepared.renew(&mut self.gpu, &self.weights)
    }

    fn allocated(&self) -> u64 {
        let ranks = self.prepared.iter().flat_map(|prepared| &prepared.ranks);
        (self.gpu.allocated() + ranks.map(|ranks| ranks.allocated()).sum::<usize>()) as u64
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        self.inflict(damage);
    }

    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        self.gpu.guards_intact()
    }
}
