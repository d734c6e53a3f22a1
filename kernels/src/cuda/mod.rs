//! The CUDA backend. It needs NVIDIA's driver and NVRTC at run time, and nothing at build time.

mod arguments;
mod driver;
mod launches;
mod nvrtc;
mod packing;
mod step;
#[cfg(test)]
mod tests;
mod tiling;
mod weights;
mod workspace;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Instant;

use driver::{Event, Function, Gpu, Graph, Pinned};
use launches::{Launch, Launches, Shape, decode_size};
use nvrtc::Nvrtc;
use rayon::prelude::*;
use tandem_step::{DECODE_ROWS, Fault, Limits, Phase};
use tiling::{DECODE_SIZES, Kernel};
use weights::Weights;
use workspace::{Rows, Workspace};

use crate::{Backend, Batch, Error, Matrix, Op, Output, Parts, Probe, Program, Result, Vector};

const QUEUE_DEPTH: usize = 2;
/// For compiled kernels, graphs, and the rounding of allocations to pages.
const RESERVE: u64 = 512 << 20;

pub struct Cuda {
    gpu: Gpu,
    weights: Weights,
    prepared: Option<Prepared>,
}

// SAFETY: the driver's handles belong to no thread, and each method binds the context to the one that calls it.
unsafe impl Send for Cuda {}

struct Prepared {
    program: Program,
    workspace: Workspace,
    functions: HashMap<Kernel, Function>,
    /// A whole decode step, for each of [`DECODE_SIZES`].
    graphs: Vec<Graph>,
    idle: Vec<Staging>,
    busy: VecDeque<Staging>,
}

/// The host's side of one batch.
struct Staging {
    step: Pinned,
    input: Pinned,
    output: Pinned,
    results: Pinned,
    done: Event,
    rows: usize,
    /// The log probabilities that each draw asked for.
    draws: Vec<Option<u8>>,
}

impl Cuda {
    /// The devices that the driver lists, whether or not they can be used.
    pub fn count() -> Result<usize> {
        driver::device_count()
    }

    pub fn new(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        Nvrtc::get()?;
        Ok(Self { gpu, weights: Weights::default(), prepared: None })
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
        Ok(Probe {
            bandwidth: (2 * COPIES * bytes) as f64 / start.elapsed().as_secs_f64(),
            description: gpu.name()?,
            memory_pool: gpu.uuid()?,
            free_memory: free as u64,
            reserve: RESERVE,
            weight_growth: 1.02,
            // Enough jobs to keep each processor busy to the end, and enough rows for each expert.
            prefill_rows: if gpu.target.hopper { 4096 } else { 1024 },
        })
    }
}

fn queue(gpu: &Gpu, functions: &HashMap<Kernel, Function>, launches: &[Launch]) -> Result<()> {
    launches.iter().enumerate().try_for_each(|(index, Launch { kernel, grid, argument })| {
        gpu.launch(functions[kernel], kernel, *grid, argument, index > 0)
    })
}

/// One batch of each shape that has kernels of its own, the decode sizes first.
fn shapes() -> impl Iterator<Item = Shape> {
    let decode = DECODE_SIZES.map(|rows| Shape { phase: Phase::Decode, lengths: vec![1; rows], draws: rows });
    decode.into_iter().chain(DECODE_SIZES.map(|draws| Shape {
        phase: Phase::Prefill,
        lengths: vec![1; draws],
        draws,
    }))
}

fn unprepared() -> Error {
    Error::BadStep("it came out of turn".into())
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

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        let Self { gpu, weights, .. } = self;
        gpu.bind()?;
        weights.finish_loading();
        let (workspace, target) = (Workspace::new(gpu, weights, &program, limits)?, gpu.target);
        let lists: Vec<_> =
            shapes().map(|shape| Launches::of(&target, weights, &workspace, &program, &shape)).collect();

        let (kernels, nvrtc) =
            (lists.iter().flatten().map(|launch| &launch.kernel).collect::<HashSet<_>>(), Nvrtc::get()?);
        let cubins = kernels
            .into_par_iter()
            .map(|kernel| Ok((kernel, nvrtc.cubin(kernel, &target)?)))
            .collect::<Result<Vec<_>>>()?;
        let functions = cubins
            .into_iter()
            .map(|(kernel, cubin)| Ok((kernel.clone(), gpu.load(kernel, &cubin)?)))
            .collect::<Result<_>>()?;
        let graphs = lists[..DECODE_SIZES.len()]
            .iter()
            .map(|list| gpu.capture(|gpu| queue(gpu, &functions, list)))
            .collect::<Result<_>>()?;

        let words = |buffer: Option<crate::Buffer>| {
            buffer.map_or(0, |buffer| limits.rows * workspace.buffers[buffer.0].pitch)
        };
        let staging = |_| {
            Ok(Staging {
                step: gpu.pinned(step::most_words(limits))?,
                input: gpu.pinned(words(program.input))?,
                output: gpu.pinned(words(program.output))?,
                results: gpu.pinned(step::DRAWN_WORDS + weights.ledger.len())?,
                done: gpu.event()?,
                rows: 0,
                draws: Vec::with_capacity(DECODE_ROWS),
            })
        };
        let idle = (0..QUEUE_DEPTH).map(staging).collect::<Result<_>>()?;
        self.prepared = Some(Prepared { program, workspace, functions, graphs, idle, busy: VecDeque::new() });
        gpu.synchronize()
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], _taps: &[crate::Tap]) -> Result<()> {
        let Prepared { program, workspace, functions, graphs, idle, busy } =
            self.prepared.as_mut().ok_or_else(unprepared)?;
        let (gpu, rows) = (&self.gpu, batch.row_count());
        program.check_input(rows, input)?;
        gpu.bind()?;
        let staging = busy.push_back_mut(idle.pop().ok_or_else(unprepared)?);
        let samples = program.ops.iter().any(|op| matches!(op, Op::Sample { .. }));
        staging.rows = rows;
        staging.draws.extend(batch.draws().filter(|_| samples).map(|draw| draw.sampling.logprobs));

        // SAFETY: this staging was idle, so nothing in the stream uses its memory.
        let (step, padded) = unsafe { (staging.step.words(), staging.input.words()) };
        let words = step::encode(batch, staging.results.address(), step);
        if let Some(Rows { values, width, pitch }) = program.input.map(|buffer| workspace.buffers[buffer.0]) {
            for (padded, row) in padded.chunks_mut(pitch).zip(input.chunks(width)) {
                padded[..width].copy_from_slice(bytemuck::cast_slice(row));
            }
            gpu.copy(values, staging.input.address(), 4 * rows * pitch)?;
        }
        gpu.copy(workspace.step, staging.step.address(), 4 * words)?;
        if batch.phase() == Phase::Decode {
            gpu.replay(graphs[decode_size(rows)])?;
        } else {
            let lengths = batch.sequences().map(|(_, sequence, _)| sequence.tokens.len()).collect();
            let shape = Shape { phase: Phase::Prefill, lengths, draws: staging.draws.len() };
            queue(gpu, functions, &Launches::of(&gpu.target, &self.weights, workspace, program, &shape))?;
        }
        if let Some(Rows { values, pitch, .. }) = program.output.map(|buffer| workspace.buffers[buffer.0]) {
            gpu.copy(staging.output.address(), values, 4 * rows * pitch)?;
        }
        gpu.record(staging.done)
    }

    fn collect(&mut self) -> Result<Output> {
        let Prepared { program, workspace, idle, busy, .. } =
            self.prepared.as_mut().ok_or_else(unprepared)?;
        self.gpu.bind()?;
        self.gpu.wait(busy.front().ok_or_else(unprepared)?.done)?;
        let staging = idle.push_mut(busy.pop_front().ok_or_else(unprepared)?);
        // SAFETY: the work that used this staging has ended.
        let (results, padded) = unsafe { (staging.results.words(), staging.output.words()) };
        let (drawn, unbalanced) = results.split_at_mut(step::DRAWN_WORDS);

        let mut output = Output::default();
        for (flag, (_, fault)) in unbalanced.iter_mut().zip(&self.weights.ledger) {
            output.faults.extend((std::mem::take(flag) != 0).then(|| fault.clone()));
        }
        let drawn = bytemuck::cast_slice::<_, step::Drawn>(drawn).iter().zip(staging.draws.drain(..));
        match drawn.map(|(drawn, alternatives)| drawn.sampled(alternatives)).collect() {
            Some(sampled) => output.sampled = sampled,
            None => output.faults.push(Fault::NotFinite("output".into())),
        }
        if let Some(Rows { width, pitch, .. }) = program.output.map(|buffer| workspace.buffers[buffer.0]) {
            output.rows.reserve_exact(staging.rows * width);
            padded
                .chunks(pitch)
                .take(staging.rows)
                .for_each(|row| output.rows.extend_from_slice(bytemuck::cast_slice(&row[..width])));
        }
        Ok(output)
    }

    fn queue_depth(&self) -> usize {
        QUEUE_DEPTH
    }

    fn kernels(&self) -> Vec<String> {
        let target = self.gpu.target;
        let tier = if target.hopper { "Hopper" } else { "sm_80" };
        let launch = if target.dependent_launch { ", dependent launch" } else { "" };
        let kernels: BTreeSet<_> = self
            .prepared
            .iter()
            .flat_map(|prepared| prepared.functions.keys())
            .map(Kernel::summary)
            .collect();
        std::iter::once(format!("{tier} tier on sm_{}{launch}", target.architecture)).chain(kernels).collect()
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        use crate::Target;
        let crate::Damage::Flip { target, .. } = damage else { return };
        let Prepared { program, workspace, .. } = self.prepared.as_ref().unwrap();
        let tile = |page: u32, kind: usize| {
            let attend = program.attends().next().unwrap();
            let index = 2 * page as usize * attend.heads.kv + kind;
            workspace.caches[0].values + (index * workspace::cache_tile_bytes(attend)) as u64
        };
        let state = |slot: u32| {
            let heads = program
                .ops
                .iter()
                .find_map(|op| if let Op::Recur(recur) = op { Some(recur.heads) } else { None });
            workspace.states[0].values
                + (slot as usize * heads.unwrap().value_heads * tiling::STATE_BYTES) as u64
        };
        self.gpu.flip_bit(match target {
            Target::Matrix(matrix) => self.weights.matrices[matrix.0].sweeps[0].segments[0].1.tiles,
            Target::Vector(vector) => self.weights.vectors[vector.0],
            Target::State { slot, .. } => state(slot),
            Target::History { slot, .. } => state(slot) + 4 * 128 * 128,
            Target::Keys { page, .. } => tile(page, 0),
            Target::Values { page, .. } => tile(page, 1),
        });
    }

    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        self.gpu.guards_intact()
    }
}
