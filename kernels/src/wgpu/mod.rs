//! The backend for any GPU that Vulkan, Metal or DX12 reaches. It needs nothing but that driver.

mod adapters;
mod commands;
#[cfg(any(test, feature = "faults"))]
mod damage;
mod flights;
mod gpu;
mod launches;
mod prepared;
mod probe;
mod recording;
mod shaders;
mod step;
mod tables;
#[cfg(test)]
mod tests;
mod weights;
mod workspace;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use flights::QUEUE_DEPTH;
use gpu::Gpu;
use prepared::{Prepared, out_of_turn};
use tandem_step::{Limits, Phase};
use weights::{Loaded, Weights};

use crate::{Backend, Batch, Matrix, Output, Parts, Peers, Program, Result, Tap, Vector};

pub struct Wgpu {
    prepared: Option<Prepared>,
    weights: Weights,
    peers: Option<Box<dyn Peers>>,
    gpu: Arc<Gpu>,
}

impl Wgpu {
    pub fn new(ordinal: usize) -> Result<Self> {
        let adapter = adapters::get(ordinal)?;
        let tier = gpu::best_tier(&adapter);
        Ok(Self::on(Arc::new(Gpu::open(adapter, tier)?)))
    }

    fn on(gpu: Arc<Gpu>) -> Self {
        Self { prepared: None, weights: Weights::default(), peers: None, gpu }
    }

    /// The ordinals of the real GPUs, but for those with one of these UUIDs.
    pub fn beside_cuda(taken: &[String]) -> Vec<usize> {
        adapters::beside_cuda(taken)
    }

    /// Those that kernels are given.
    fn buffers(&self) -> impl Iterator<Item = &wgpu::Buffer> {
        let stage = self.prepared.iter().map(|prepared| &prepared.stage);
        let kept = stage.clone().flat_map(|stage| &stage.workspace.kept).flat_map(|kept| &kept.pieces);
        let segments = self.weights.matrices.iter().flat_map(|matrix| &matrix.segments);
        let all = stage.map(|stage| &stage.memory).chain(kept.map(|piece| &piece.1));
        all.chain(segments.map(|segment| &segment.data)).map(|data| &data.buffer)
    }

    fn label(&self, plain: bool) -> String {
        format!("{}{:?}", if plain { "plain " } else { "" }, self.gpu.adapter.info.backend)
    }
}

impl Backend for Wgpu {
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix> {
        self.weights.matrices.push(Loaded::new(&self.gpu, name, parts)?);
        Ok(Matrix(self.weights.matrices.len() - 1))
    }

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector> {
        self.weights.vectors.push((name.into(), values.to_vec()));
        Ok(Vector(self.weights.vectors.len() - 1))
    }

    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()> {
        self.peers = Some(peers);
        Ok(())
    }

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        self.prepared = Some(Prepared::new(&self.gpu, &self.weights, program, limits, self.peers.take())?);
        self.weights.vectors.clear();
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()> {
        self.prepared.as_mut().ok_or_else(out_of_turn)?.submit(&self.gpu, &self.weights, batch, input, taps)
    }

    fn collect(&mut self) -> Result<Output> {
        self.prepared.as_mut().ok_or_else(out_of_turn)?.collect(&self.gpu)
    }

    fn queue_depth(&self) -> usize {
        QUEUE_DEPTH
    }

    fn kernels(&self) -> Vec<String> {
        let parts = self.prepared.iter().flat_map(|prepared| prepared.stage.parts.iter().flatten());
        let name =
            |launch: &launches::Launch| format!("{} {}", self.label(false), launch.pipeline.kernel.summary());
        parts.flat_map(|part| &part.launches).map(name).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The API and the kernels, with a hash of what they were compiled for.
    fn kernel(&self, op: usize, phase: Phase, _rows: usize) -> String {
        let Some(Prepared { stage, .. }) = &self.prepared else { return String::new() };
        let mut kernels: Vec<_> =
            stage.parts[phase as usize][op].launches.iter().map(|launch| &launch.pipeline.kernel).collect();
        if kernels.is_empty() {
            return "sum through the host".into();
        }
        kernels.dedup();
        let (names, mut hash) =
            (Vec::from_iter(kernels.iter().map(|kernel| kernel.summary())), DefaultHasher::new());
        kernels.hash(&mut hash);
        format!(
            "{} {} #{:06x}",
            self.label(stage.plain.contains(&(op, phase))),
            names.join(", "),
            hash.finish() >> 40
        )
    }

    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()> {
        let stage = &mut self.prepared.as_mut().ok_or_else(out_of_turn)?.stage;
        stage.plain.extend(ops.iter().map(|&op| (op, phase)));
        stage.renew(&self.gpu, &self.weights, ops, phase)
    }

    fn allocated(&self) -> u64 {
        self.buffers().map(wgpu::Buffer::size).sum()
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        self.inflict(damage);
    }

    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        self.inspect_guards()
    }
}
