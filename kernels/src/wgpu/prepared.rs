//! A program that is ready to run, and a batch's way to the queue.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;
use tandem_step::{DECODE_ROWS, LAST_SAMPLED, Limits, Phase};

use super::commands::Commands;
use super::flights::{Flight, Flights};
use super::gpu::{Bound, Gpu};
use super::launches::{Builder, Counts, Launch, Part};
use super::weights::Weights;
use super::workspace::{Word, Workspace};
use super::{recording, step};
use crate::reference::plain::peak;
use crate::{Batch, Buffer, Error, Op, Output, Peers, Program, Result, Tap, peers};

/// Prefill is sent in runs of so many operations, since a desktop resets a GPU that is busy with one for seconds.
const PREFILL_RUN: usize = 8;
const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];

pub(super) fn out_of_turn() -> Error {
    Error::BadStep("it came out of turn".into())
}

/// What no batch changes.
pub(super) struct Stage {
    pub program: Program,
    pub workspace: Workspace,
    pub memory: Bound,
    /// By phase and operation.
    pub parts: [Vec<Part>; 2],
    ends: [Vec<Launch>; 2],
    /// The logits of one draw, or zero.
    pub vocab: usize,
    /// The operations that plain code runs.
    pub plain: HashSet<(usize, Phase)>,
    /// What damage has put in place of operations.
    pub replaced: HashMap<(usize, Phase), Op>,
}

pub(super) struct Prepared {
    pub stage: Stage,
    flights: Flights,
}

impl Prepared {
    pub fn new(
        gpu: &Gpu,
        weights: &Weights,
        program: Program,
        limits: Limits,
        mut peers: Option<Box<dyn Peers>>,
    ) -> Result<Self> {
        if let Some(peers) = &mut peers {
            peers::hear(&mut **peers, &[])?;
        }
        let workspace = Workspace::new(gpu, weights, &program, limits)?;
        let builder = Builder { gpu, weights, workspace: &workspace, program: &program };
        let parts = PHASES.map(|phase| {
            Vec::from_iter(
                program.ops.iter().enumerate().map(|(index, op)| builder.part(index, op, phase, false)),
            )
        });
        let end = parts.iter().flatten().fold(workspace.space.end, |end, part| end.max(part.end));
        let (ends, memory) = (builder.ends(), workspace.allocate(gpu, weights, end)?);

        let (mut vocab, mut width) = (0, program.output.map_or(0, |buffer| program.buffers[buffer.0]));
        for op in &program.ops {
            match op {
                Op::Sample { matrix, .. } => vocab = weights.matrices[matrix.0].outputs(),
                Op::Sum { residual, .. } => width = width.max(program.buffers[residual.0]),
                _ => (),
            }
        }
        let words = workspace.ledger.len() + DECODE_ROWS.min(limits.rows) * vocab + limits.rows * width;
        let (flights, (plain, replaced)) =
            (Flights::new(gpu, words, limits.slots, peers)?, Default::default());
        let stage = Stage { program, workspace, memory, parts, ends, vocab, plain, replaced };
        stage.compile(gpu).map(|()| Self { stage, flights })
    }

    pub fn submit(
        &mut self,
        gpu: &Gpu,
        weights: &Weights,
        batch: &Batch,
        input: &[f32],
        taps: &[Tap],
    ) -> Result<()> {
        let Self { stage, flights } = self;
        let Stage { program, workspace, memory, .. } = &*stage;
        program.check_input(batch.row_count(), input)?;
        let mut flight = flights.board(stage, batch, taps)?;

        // The step goes with the first commands. Its tokens may wait for the last batch, and encoding need not.
        let mut unsent = Some(step::encode(batch, &program.rope));
        let mut send = |flights: &mut Flights, commands: &mut Commands| {
            let commands = commands.finish();
            if let Some(mut words) = unsent.take() {
                for (index, row) in batch.rows().enumerate().filter(|(_, row)| row.token == LAST_SAMPLED) {
                    words[step::token_index(index)] = flights.last_sampled(gpu, stage, row.sequence.slot)?;
                }
                gpu.write(&memory.buffer, step::START, &words);
                gpu.write(&memory.buffer, workspace.ledger.start, &vec![0u32; workspace.ledger.len()]);
                program.input.inspect(|buffer| gpu.write(&memory.buffer, workspace.buffers[buffer.0], input));
            }
            gpu.submit(commands)
        };

        let (mut commands, parts) =
            (Commands::new(gpu, memory, Counts::of(batch)), &stage.parts[batch.phase() as usize]);
        for copy in batch.copies() {
            let slots = [("source_slot", copy.from as usize), ("target_slot", copy.to as usize)];
            let states = program.ops.iter().zip(parts).filter(|(op, _)| matches!(op, Op::Recur(_)));
            states
                .flat_map(|(_, part)| &part.occasional)
                .for_each(|launch| commands.launch(&launch.with(&slots)));
        }
        commands.all(&stage.ends[0]);
        let (mut taps, mut last_sum) = (taps.iter().enumerate().peekable(), Vec::new());
        for (index, (op, part)) in program.ops.iter().zip(parts).enumerate() {
            let pieces: Vec<_> = std::iter::from_fn(|| taps.next_if(|(_, tap)| tap.op == index))
                .map(|(number, &tap)| (number, recording::pieces(stage, weights, part, batch, tap)))
                .collect();
            let recorder = &mut flight.recorder;
            pieces
                .iter()
                .try_for_each(|(tap, [before, _])| recorder.record(gpu, &mut commands, *tap, before))?;
            commands.all(&part.launches);
            pieces
                .iter()
                .try_for_each(|(tap, [_, after])| recorder.record(gpu, &mut commands, *tap, after))?;
            match *op {
                Op::Sample { .. } => {
                    let words = flight.draws.len() * stage.vocab;
                    commands.copy(
                        (&memory.buffer, part.logits),
                        (&flight.results, workspace.ledger.len()),
                        words,
                    );
                }
                Op::Sum { residual, .. } => {
                    stage.fetch_rows(&mut commands, &flight, residual);
                    let submission = send(flights, &mut commands)?;
                    let mut rows = gpu
                        .read(&flight.results, submission, |words| stage.rows_in(words, &flight, residual))?;
                    let (peers, first) = (flights.peers()?, last_sum.is_empty());
                    // The first sum takes nothing from the other ranks' rows.
                    if !first && !peak(&rows).is_finite() {
                        gpu.write(&memory.buffer, workspace.address(Word::Alarm(index)), &[1u32]);
                    }
                    last_sum.resize(rows.len(), 0.0);
                    flight.sums.push(peers::sum(peers, first, &mut rows, &mut last_sum)?);
                    gpu.write(&memory.buffer, workspace.buffers[residual.0], &rows);
                }
                _ if batch.phase() == Phase::Prefill && (index + 1) % PREFILL_RUN == 0 => {
                    send(flights, &mut commands)?;
                }
                _ => (),
            }
        }
        commands.all(&stage.ends[1]);
        commands.copy((&memory.buffer, workspace.ledger.start), (&flight.results, 0), workspace.ledger.len());
        program.output.inspect(|&buffer| stage.fetch_rows(&mut commands, &flight, buffer));
        let submission = send(flights, &mut commands)?;
        flights.depart(gpu, stage, flight, submission)
    }

    pub fn collect(&mut self, gpu: &Gpu) -> Result<Output> {
        self.flights.collect(gpu, &self.stage)
    }
}

impl Stage {
    /// Takes up a change in `plain` or `replaced`.
    pub fn renew(&mut self, gpu: &Gpu, weights: &Weights, ops: &[usize], phase: Phase) -> Result<()> {
        let builder = Builder { gpu, weights, workspace: &self.workspace, program: &self.program };
        for &op in ops {
            let plain = self.plain.contains(&(op, phase));
            let actual = self.replaced.get(&(op, phase)).filter(|_| !plain).unwrap_or(&self.program.ops[op]);
            self.parts[phase as usize][op] = builder.part(op, actual, phase, plain);
        }
        self.compile(gpu)
    }

    fn compile(&self, gpu: &Gpu) -> Result<()> {
        let launches =
            self.parts.iter().flatten().flat_map(|part| part.launches.iter().chain(&part.occasional));
        let pipelines: HashMap<_, _> = launches
            .chain(self.ends.iter().flatten())
            .map(|launch| (&launch.pipeline.kernel, &launch.pipeline))
            .collect();
        pipelines.into_par_iter().for_each(|(_, pipeline)| _ = gpu.compiled(pipeline));
        gpu.check()
    }

    /// Where a buffer's rows are among a flight's results.
    fn place_of_rows(&self, flight: &Flight, buffer: Buffer) -> std::ops::Range<usize> {
        let start = self.workspace.ledger.len() + flight.draws.len() * self.vocab;
        start..start + flight.rows * self.program.buffers[buffer.0]
    }

    fn fetch_rows(&self, commands: &mut Commands, flight: &Flight, buffer: Buffer) {
        let (from, to) = (self.workspace.buffers[buffer.0], self.place_of_rows(flight, buffer));
        commands.copy((&self.memory.buffer, from), (&flight.results, to.start), to.len());
    }

    pub fn rows_in(&self, results: &[u32], flight: &Flight, buffer: Buffer) -> Vec<f32> {
        bytemuck::cast_slice(&results[self.place_of_rows(flight, buffer)]).to_vec()
    }
}
