//! From a program's operations to kernel launches.

mod experts;
mod mixers;
mod products;

use std::mem::offset_of;

use products::{Extent, into};
use tandem_step::Phase;

use super::arguments::{self, Ending, Product, Segment};
use super::driver::Address;
use super::step::Step;
use super::tiling::{self, DECODE_SIZES, Kernel, Seat, Target, VOCABULARY_SLICES};
use super::weights::Weights;
use super::workspace::Workspace;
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

pub(super) struct Launches<'a> {
    target: &'a Target,
    weights: &'a Weights,
    workspace: &'a Workspace,
    program: &'a Program,
    shape: &'a Shape,
    all: Extent,
    list: Vec<Launch>,
    /// For a decode product that would come next.
    seat: Seat,
    /// The word that the next norms set if their input is not finite, or null.
    alarm: Address,
}

impl<'a> Launches<'a> {
    pub fn of(
        target: &'a Target,
        weights: &'a Weights,
        workspace: &'a Workspace,
        program: &'a Program,
        shape: &'a Shape,
    ) -> Vec<Launch> {
        let count = workspace.step + offset_of!(Step, rows) as Address;
        let all = Extent { phase: shape.phase, rows: shape.lengths.iter().sum(), count, gather: 0 };
        let mut launches = Self {
            target,
            weights,
            workspace,
            program,
            shape,
            all,
            list: Vec::new(),
            seat: Seat::Wide,
            alarm: 0,
        };
        launches.turns();
        let (mut caches, mut states) = (workspace.caches.iter(), workspace.states.iter());
        for op in &program.ops {
            match *op {
                Op::Embed { table, scale, output } => launches.embed(table, scale, output),
                Op::Project { input, norm, matrix, bias, output } => {
                    let bias = bias.map_or(0, |bias| weights.vectors[bias.0]);
                    launches.normed_product(
                        all,
                        input,
                        norm,
                        matrix,
                        Product { bias, ..into(workspace.buffers[output.0]) },
                    );
                }
                Op::Gate { input, norm, matrix, output } => {
                    let gated = workspace.operands[output.0].of(all.phase);
                    launches.normed_product(
                        all,
                        input,
                        norm,
                        matrix,
                        Product { gated, ..Product::default() },
                    );
                }
                Op::Attend(ref attend) => launches.attend(attend, caches.next().expect("each has a cache")),
                Op::Recur(ref recur) => launches.recur(recur, states.next().expect("each has states")),
                Op::Mixture(ref mixture) => launches.mixture(mixture),
                Op::Accumulate { input, matrix, residual } => {
                    let input = workspace.operands[input.0].of(all.phase);
                    launches.product(
                        all,
                        matrix,
                        Ending::Accumulate,
                        Product { input, ..into(workspace.buffers[residual.0]) },
                    );
                }
                Op::Sum { .. } => (),
                Op::Sample { input, norm, matrix } => launches.sample(input, norm, matrix),
            }
        }
        let verdict =
            arguments::Verdict { step: workspace.step, entries: workspace.entries, ledger: workspace.ledger };
        launches.push(Kernel::new("verdict", 256), [weights.ledger.len(), 1, 1], verdict);
        launches.list
    }

    fn push(&mut self, kernel: Kernel, grid: [usize; 3], argument: impl bytemuck::Pod) {
        self.seat = Seat::Wide;
        self.list.push(Launch { kernel, grid, argument: bytemuck::bytes_of(&argument).to_vec() });
    }

    fn ledger(&self, entry: usize) -> Address {
        self.workspace.ledger + 4 * entry as Address
    }

    fn embed(&mut self, table: Matrix, scale: f32, output: Buffer) {
        let (matrix, &Workspace { step, last_sampled, .. }) =
            (&self.weights.matrices[table.0], self.workspace);
        let (format, Segment { tiles, sums, .. }) = matrix.sweeps[0].segments[0];
        let (ledger, output) = (self.ledger(matrix.entry), self.workspace.buffers[output.0].values);
        let argument = arguments::Embed { step, last_sampled, tiles, sums, ledger, output, scale, unused: 0 };
        self.push(tiling::embed(format, matrix.tiles), [self.all.rows, 1, 1], argument);
    }

    fn sample(&mut self, input: Buffer, norm: Norm, matrix: Matrix) {
        let (&Workspace { step, logits, slices, candidates, last_sampled, .. }, draws) =
            (self.workspace, self.shape.draws);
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
            into(logits),
        );
        let (vocab, pitch) = (logits.width as u32, logits.pitch as u32);
        let argument =
            arguments::Sample { step, logits: logits.values, slices, candidates, last_sampled, vocab, pitch };
        let [scan, draw] = tiling::sampling();
        self.push(scan, [VOCABULARY_SLICES, draws, 1], argument);
        self.push(draw, [draws, 1, 1], argument);
    }
}
