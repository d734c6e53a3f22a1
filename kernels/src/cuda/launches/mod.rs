//! From a program's operations to kernel self.

mod experts;
mod mixers;
mod products;

use std::collections::HashSet;
use std::mem::offset_of;

use products::{Extent, into};
use tandem_step::Phase;

use super::arguments::{self, Ending, Product};
use super::driver::Address;
use super::ledger::Word;
use super::step::Step;
use super::tiling::{self, DECODE_SIZES, Kernel, Seat, Target, VOCABULARY_SLICES};
use super::weights::Weights;
use super::workspace::{Kept, Rows, Workspace};
use crate::{Buffer, Matrix, Norm, Op, Program};

pub(super) struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub argument: Vec<u8>,
}

/// All that the launches depend on in a batch. Decode kernels read the rest from the step, so that one graph
/// serves all batches up to its size.
pub(super) struct Shape {
    pub phase: Phase,
    /// The rows of each sequence.
    pub lengths: Vec<usize>,
    pub draws: usize,
}

/// The index in [`DECODE_SIZES`] of the kernels for this many rows.
pub(super) fn decode_size(rows: usize) -> usize {
    DECODE_SIZES.partition_point(|&size| size < rows)
}

pub(super) enum Work {
    Launch(Launch),
    /// Operation `op` is a sum between ranks.
    Sum {
        op: usize,
    },
    /// The ranks' logits go to the first.
    Gather,
}

/// All the work for one batch.
pub(super) struct Pass {
    /// What comes first, then each operation's, and then what comes last.
    pub parts: Vec<Vec<Work>>,
}

impl Pass {
    pub fn part_of(op: usize) -> usize {
        op + 1
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.parts.iter().flat_map(|part| kernels(part))
    }
}

pub(super) fn kernels(part: &[Work]) -> impl Iterator<Item = &Kernel> {
    part.iter().filter_map(|work| if let Work::Launch(launch) = work { Some(&launch.kernel) } else { None })
}

/// The operations that do not run as the program has them, with the phase in which they do not.
#[derive(Default)]
pub(super) struct Substitutes {
    pub plain: HashSet<(usize, Phase)>,
    #[cfg(any(test, feature = "faults"))]
    pub replaced: std::collections::HashMap<(usize, Phase), Op>,
}

pub(super) struct Launches<'a> {
    /// For the operation at hand.
    target: Target,
    pub weights: &'a Weights,
    pub workspace: &'a Workspace,
    pub program: &'a Program,
    shape: &'a Shape,
    all: Extent,
    list: Vec<Work>,
    /// For a decode product that would come next.
    seat: Seat,
    /// The word that the next norms set if their input is not finite.
    alarm: Address,
}

impl<'a> Launches<'a> {
    pub fn new(
        target: Target,
        weights: &'a Weights,
        workspace: &'a Workspace,
        program: &'a Program,
        shape: &'a Shape,
    ) -> Self {
        let count = workspace.step + offset_of!(Step, rows) as Address;
        let all = Extent { phase: shape.phase, rows: shape.lengths.iter().sum(), count, gather: 0 };
        Self { target, weights, workspace, program, shape, all, list: Vec::new(), seat: Seat::Wide, alarm: 0 }
    }

    pub fn pass(mut self, substitutes: &Substitutes) -> Pass {
        let (device, program, ledger) = (self.target, self.program, &self.workspace.ledger);
        self.turns();
        self.tally(program.input, Word::InputSum, Word::InputAlarm);
        let mut starts = vec![0];
        for (index, op) in program.ops.iter().enumerate() {
            let plain = substitutes.plain.contains(&(index, self.all.phase));
            #[cfg(any(test, feature = "faults"))]
            let op = substitutes.replaced.get(&(index, self.all.phase)).filter(|_| !plain).unwrap_or(op);
            (self.target, self.alarm) =
                (if plain { device.plain() } else { device }, ledger.address(Word::Alarm(index)));
            starts.push(self.list.len());
            self.operation(index, op);
        }
        self.target = device;
        starts.push(self.list.len());
        self.tally(program.output, Word::RowsSum, Word::Alarm(program.ops.len()));
        let verdict =
            arguments::Verdict { step: self.workspace.step, entries: ledger.entries, ledger: ledger.words };
        self.push(Kernel::new("verdict", 256), [ledger.count, 1, 1], verdict);
        let mut parts: Vec<_> = starts.into_iter().rev().map(|start| self.list.split_off(start)).collect();
        parts.reverse();
        Pass { parts }
    }

    /// The kernels for steering and for audits, which no pass names.
    pub fn occasional_kernels(self) -> Vec<Kernel> {
        let mut all = tiling::sampling().to_vec();
        for attend in self.program.attends() {
            all.extend(self.attention(attend, &Kept::default()).0.plain.into_iter().skip(1));
        }
        all
    }

    fn operation(&mut self, index: usize, op: &Op) {
        let (&Self { weights, workspace, all, .. }, kept) = (&*self, &self.workspace.kept[index]);
        match *op {
            Op::Embed { table, scale, output } => self.embed(table, scale, output),
            Op::Project { input, norm, matrix, bias, output } => {
                let bias = bias.map_or(0, |bias| weights.vectors[bias.0]);
                self.normed_product(
                    all,
                    input,
                    norm,
                    matrix,
                    Product { bias, ..into(workspace.buffers[output.0]) },
                );
            }
            Op::Gate { input, norm, matrix, output } => {
                let gated = workspace.operands[output.0].of(all.phase);
                self.normed_product(all, input, norm, matrix, Product { gated, ..Product::default() });
            }
            Op::Attend(ref attend) => self.attend(attend, kept),
            Op::Recur(ref recur) => self.recur(recur, kept),
            Op::Mixture(ref mixture) => self.mixture(mixture),
            Op::Accumulate { input, matrix, residual } => {
                let input = workspace.operands[input.0].of(all.phase);
                self.product(
                    all,
                    matrix,
                    Ending::Accumulate,
                    Product { input, ..into(workspace.buffers[residual.0]) },
                );
            }
            Op::Sum { .. } => {
                self.seat = Seat::Wide;
                self.list.push(Work::Sum { op: index });
            }
            Op::Sample { input, norm, matrix } => self.sample(input, norm, matrix),
        }
    }

    fn tally(&mut self, buffer: Option<Buffer>, sum: Word, alarm: Word) {
        let Workspace { step, buffers, ledger, .. } = self.workspace;
        if let Some(Rows { values, width, pitch }) = buffer.map(|buffer| buffers[buffer.0]) {
            let (sum, alarm) = (ledger.address(sum), ledger.address(alarm));
            let argument = arguments::Tally {
                step: *step,
                values,
                sum,
                alarm,
                width: width as u32,
                pitch: pitch as u32,
            };
            self.push(Kernel::new("tally_rows", 512), [self.all.rows, 1, 1], argument);
        }
    }

    fn push(&mut self, mut kernel: Kernel, grid: [usize; 3], argument: impl bytemuck::Pod) {
        self.seat = Seat::Wide;
        kernel.plain |= self.target.portable;
        self.list.push(Work::Launch(Launch {
            kernel,
            grid,
            argument: bytemuck::bytes_of(&argument).to_vec(),
        }));
    }

    fn ledger(&self, entry: usize) -> Address {
        self.workspace.ledger.words + 4 * entry as Address
    }

    fn embed(&mut self, table: Matrix, scale: f32, output: Buffer) {
        let (matrix, &Workspace { step, last_sampled, .. }) =
            (&self.weights.matrices[table.0], self.workspace);
        let (format, table) = matrix.sweeps[0].segments[0];
        let (ledger, output) = (self.ledger(matrix.entry), self.workspace.buffers[output.0].values);
        let argument = arguments::Embed { step, last_sampled, table, ledger, output, scale, unused: 0 };
        self.push(tiling::embed(format, matrix.tiles), [self.all.rows, 1, 1], argument);
    }

    fn sample(&mut self, input: Buffer, norm: Norm, matrix: Matrix) {
        let (&Workspace { step, own_logits, logits, .. }, draws) = (self.workspace, self.shape.draws);
        if draws == 0 {
            return;
        }
        let [count, gather] = [offset_of!(Step, draw_count), offset_of!(Step, drawn_rows)]
            .map(|offset| step + offset as Address);
        self.normed_product(
            Extent { phase: Phase::Decode, rows: draws, count, gather },
            input,
            norm,
            matrix,
            into(own_logits),
        );
        if !self.program.vocabulary_shares.is_empty() {
            self.list.push(Work::Gather);
        }
        if logits.width > 0 {
            self.draw(logits.values, 0);
        }
    }

    /// Makes the steered draws again, after the pass has made them all as if they were not.
    pub fn redraw(mut self) -> Vec<Work> {
        self.draw(self.workspace.steered, self.workspace.logits.values);
        self.list
    }

    fn draw(&mut self, logits: Address, unsteered: Address) {
        let &Workspace { step, slices, candidates, last_sampled, logits: Rows { width, pitch, .. }, .. } =
            self.workspace;
        let (vocab, pitch, draws) = (width as u32, pitch as u32, self.shape.draws);
        let argument =
            arguments::Sample { step, logits, unsteered, slices, candidates, last_sampled, vocab, pitch };
        let [steer, scan, draw] = tiling::sampling();
        if unsteered != 0 {
            let blocks = width.div_ceil(steer.threads);
            self.push(steer, [blocks, draws, 1], argument);
        }
        self.push(scan, [VOCABULARY_SLICES, draws, 1], argument);
        self.push(draw, [draws, 1, 1], argument);
    }
}
