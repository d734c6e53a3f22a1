//! A program that is ready to run: its kernels, its graphs, and a batch's way into the stream.

use std::collections::{HashSet, VecDeque};

use tandem_step::{Limits, Phase};

use super::arguments::{Attention, Record};
use super::driver::{Address, Gpu, Graph};
use super::launches::{Launch, Launches, Pass, Shape, Substitutes, Work, decode_size};
use super::ranks::{Ranks, Route};
use super::recording::{self, Piece};
use super::staging::Staging;
use super::tiling::{self, DECODE_SIZES, Kernel, STATE_BYTES};
use super::weights::Weights;
use super::workspace::Workspace;
use crate::{Batch, Error, Output, Peers, Program, Result, Tap};

pub(super) const QUEUE_DEPTH: usize = 2;

pub(super) struct Prepared {
    pub program: Program,
    pub workspace: Workspace,
    pub substitutes: Substitutes,
    pub ranks: Option<Ranks>,
    /// One for each of [`shapes`].
    pub passes: Vec<Pass>,
    /// A whole decode step for each of [`DECODE_SIZES`], unless the host has a part in it.
    graphs: Vec<Graph>,
    idle: Vec<Staging>,
    busy: VecDeque<Staging>,
}

/// One batch of each shape that has kernels of its own, the decode sizes first.
fn shapes() -> impl Iterator<Item = Shape> {
    let shapes = |phase| DECODE_SIZES.map(|rows| Shape { phase, lengths: vec![1; rows], draws: rows });
    [Phase::Decode, Phase::Prefill].into_iter().flat_map(shapes)
}

pub(super) fn out_of_turn() -> Error {
    Error::BadStep("it came out of turn".into())
}

impl Prepared {
    pub fn new(
        gpu: &mut Gpu,
        weights: &mut Weights,
        program: Program,
        limits: Limits,
        peers: Option<Box<dyn Peers>>,
        routes: &[Route],
    ) -> Result<Self> {
        let workspace =
            Workspace::new(gpu, weights, &program, limits, peers.as_ref().map_or(0, |peers| peers.rank()))?;
        let idle = (0..QUEUE_DEPTH)
            .map(|_| Staging::new(gpu, &program, &workspace, limits))
            .collect::<Result<_>>()?;
        let (substitutes, passes, graphs, busy) = Default::default();
        let mut prepared = Self { program, workspace, substitutes, ranks: None, passes, graphs, idle, busy };
        prepared.compile(gpu, weights)?;
        if let Some(peers) = peers {
            prepared.ranks =
                Some(Ranks::new(gpu, &prepared.program, &prepared.workspace, limits, peers, routes)?);
        }
        prepared.capture(gpu).map(|()| prepared)
    }

    /// Takes up a change in `substitutes`.
    pub fn renew(&mut self, gpu: &mut Gpu, weights: &Weights) -> Result<()> {
        gpu.bind().and_then(|()| gpu.synchronize())?;
        self.compile(gpu, weights).and_then(|()| self.capture(gpu))
    }

    fn compile(&mut self, gpu: &mut Gpu, weights: &Weights) -> Result<()> {
        let Self { program, workspace, substitutes, .. } = self;
        let mut kernels = HashSet::from([tiling::record()]);
        self.passes.clear();
        for shape in shapes() {
            let launches = || Launches::new(gpu.target, weights, workspace, program, &shape);
            kernels.extend(self.passes.push_mut(launches().pass(substitutes)).kernels().cloned());
            kernels.extend(launches().occasional_kernels());
        }
        gpu.load(kernels)
    }

    fn capture(&mut self, gpu: &mut Gpu) -> Result<()> {
        let Self { passes, ranks, .. } = self;
        let passes =
            &passes[..if ranks.as_ref().is_none_or(Ranks::in_graphs) { DECODE_SIZES.len() } else { 0 }];
        let capture = |(pass, rows): (&Pass, usize)| {
            gpu.capture(|gpu| {
                let mut queue = Queue {
                    gpu,
                    ranks: ranks.as_mut(),
                    phase: Phase::Decode,
                    rows,
                    draws: rows,
                    dependent: false,
                };
                pass.parts.iter().try_for_each(|part| queue.all(part))
            })
        };
        self.graphs = passes.iter().zip(DECODE_SIZES).map(capture).collect::<Result<_>>()?;
        gpu.synchronize()
    }

    /// The pass that has the kernels for so many rows.
    pub fn pass(&self, phase: Phase, rows: usize) -> &Pass {
        let size = decode_size(rows).min(DECODE_SIZES.len() - 1);
        &self.passes[size + if phase == Phase::Prefill { DECODE_SIZES.len() } else { 0 }]
    }

    pub fn submit(
        &mut self,
        gpu: &Gpu,
        weights: &Weights,
        batch: &Batch,
        input: &[f32],
        taps: &[Tap],
    ) -> Result<()> {
        let Self { program, workspace, substitutes, ranks, passes, graphs, idle, busy } = self;
        let (phase, rows) = (batch.phase(), batch.row_count());
        program.check_input(rows, input)?;
        let staging = busy.push_back_mut(idle.pop().ok_or_else(out_of_turn)?);
        let exchanges = ranks.as_mut().map_or(Ok(0), Ranks::begin_step)?;
        staging.send(gpu, program, workspace, batch, input, exchanges)?;
        let slot_bytes = workspace.slot_states * STATE_BYTES;
        for copy in batch.copies().iter().filter(|_| slot_bytes > 0) {
            let [to, from] = [copy.to, copy.from]
                .map(|slot| workspace.states + Address::from(slot) * slot_bytes as Address);
            gpu.copy(to, from, slot_bytes)?;
        }

        let lengths = batch.sequences().map(|(_, sequence, _)| sequence.tokens.len()).collect();
        let shape = Shape { phase, lengths, draws: batch.draws().count() };
        let launches = || Launches::new(gpu.target, weights, workspace, program, &shape);
        let mut queue =
            Queue { gpu, ranks: ranks.as_mut(), phase, rows, draws: shape.draws, dependent: false };
        match phase {
            Phase::Decode if taps.is_empty() && !graphs.is_empty() => {
                gpu.replay(graphs[decode_size(rows)])?
            }
            Phase::Decode => queue.tapped(&passes[decode_size(rows)], &launches(), batch, taps, staging)?,
            Phase::Prefill => {
                queue.tapped(&launches().pass(substitutes), &launches(), batch, taps, staging)?
            }
        }
        if !staging.draws.is_empty() && batch.draws().any(|draw| !draw.steering.is_none()) {
            queue.all(&launches().redraw())?;
        }
        staging.fetch(gpu, program, workspace)
    }

    pub fn collect(&mut self, gpu: &Gpu) -> Result<Output> {
        let done = self.busy.front().ok_or_else(out_of_turn)?.done;
        gpu.wait(done, self.ranks.as_ref().and_then(Ranks::patience))?;
        let staging = self.idle.push_mut(self.busy.pop_front().ok_or_else(out_of_turn)?);
        staging.output(&self.program, &self.workspace)
    }
}

/// Puts one batch's work into the stream.
struct Queue<'a> {
    gpu: &'a Gpu,
    ranks: Option<&'a mut Ranks>,
    phase: Phase,
    rows: usize,
    draws: usize,
    /// Whether the last thing in the stream is one of this batch's kernels.
    dependent: bool,
}

impl Queue<'_> {
    fn launch(&mut self, kernel: &Kernel, grid: [usize; 3], argument: &[u8]) -> Result<()> {
        self.gpu.launch(kernel, grid, argument, std::mem::replace(&mut self.dependent, true))
    }

    fn all(&mut self, part: &[Work]) -> Result<()> {
        for work in part {
            match (work, &mut self.ranks) {
                (Work::Launch(Launch { kernel, grid, argument }), _) => {
                    self.launch(kernel, *grid, argument)?
                }
                (&Work::Sum { op }, Some(ranks)) => {
                    self.dependent = ranks.sum(self.gpu, op, self.phase, self.rows, self.dependent)?
                }
                (Work::Gather, Some(ranks)) => self.dependent = ranks.gather(self.gpu, self.draws)?,
                (_, None) => return Err(Error::BadStep("it has no other ranks".into())),
            }
        }
        Ok(())
    }

    fn tapped(
        &mut self,
        pass: &Pass,
        launches: &Launches,
        batch: &Batch,
        taps: &[Tap],
        staging: &mut Staging,
    ) -> Result<()> {
        staging.taps.extend(taps.iter().map(|tap| (tap.op, Vec::new())));
        let mut taps = taps.iter().enumerate().peekable();
        for (index, part) in pass.parts.iter().enumerate() {
            let own = std::iter::from_fn(|| taps.next_if(|(_, tap)| Pass::part_of(tap.op) == index));
            let pieces: Vec<_> =
                own.map(|(number, &tap)| (number, recording::pieces(launches, batch, tap))).collect();
            pieces.iter().try_for_each(|(number, [before, _])| self.record(*number, before, staging))?;
            self.all(part)?;
            pieces.iter().try_for_each(|(number, [_, after])| self.record(*number, after, staging))?;
        }
        Ok(())
    }

    fn record(&mut self, tap: usize, pieces: &[Piece], staging: &mut Staging) -> Result<()> {
        for piece in pieces {
            let to = staging.room(self.gpu, tap, piece.values())?;
            match piece {
                Piece::Copied(record) => {
                    let kernel = tiling::record();
                    let grid = [piece.values().div_ceil(kernel.threads), 1, 1];
                    self.launch(&kernel, grid, bytemuck::bytes_of(&Record { to, ..*record }))?;
                }
                Piece::Attended { launches, argument, .. } => {
                    let argument = Attention { audit: to, ..**argument };
                    launches.iter().try_for_each(|(kernel, grid)| {
                        self.launch(kernel, *grid, bytemuck::bytes_of(&argument))
                    })?;
                }
            }
        }
        Ok(())
    }
}
