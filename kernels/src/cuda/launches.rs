//! From a program's operations to kernel launches.

use std::mem::offset_of;

use tandem_step::Phase;

use super::arguments::{self, Ahead, Ending, Normed, Product, Segment};
use super::driver::Address;
use super::packing::tile_bytes;
use super::step::Step;
use super::tiling::{self, DECODE_SIZES, Kernel, PREFILL_STRIPS, Target, VOCABULARY_SLICES};
use super::weights::{Sweep, Weights};
use super::workspace::{Cache, Rows, Workspace};
use crate::{Attend, Buffer, Matrix, Norm, Op, Program};

pub(super) struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub argument: Vec<u8>,
}

/// All that the launches depend on in a batch. Decode kernels read the rest from the step, so that one graph
/// serves all batches up to its size.
#[derive(Clone)]
pub(super) struct Shape {
    pub phase: Phase,
    /// The rows of each sequence.
    pub lengths: Vec<usize>,
    pub draws: usize,
}

/// Which of a batch's rows a product is for.
#[derive(Clone, Copy)]
struct Extent {
    phase: Phase,
    /// At least the real count.
    rows: usize,
    /// Where the device finds the real count.
    count: Address,
    gather: Address,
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
}

impl<'a> Launches<'a> {
    pub fn of(target: &'a Target, weights: &'a Weights, workspace: &'a Workspace, program: &'a Program, shape: &'a Shape) -> Vec<Launch> {
        let count = workspace.step + offset_of!(Step, rows) as Address;
        let all = Extent { phase: shape.phase, rows: shape.lengths.iter().sum(), count, gather: 0 };
        let mut launches = Self { target, weights, workspace, program, shape, all, list: Vec::new() };
        launches.turns();
        let mut caches = workspace.caches.iter();
        for (index, op) in program.ops.iter().enumerate() {
            match *op {
                Op::Recur(_) | Op::Mixture(_) => unimplemented!(),
                Op::Embed { table, output, .. } => launches.embed(table, output),
                Op::Project { input, norm, matrix, bias, output } => {
                    let bias = bias.map_or(0, |bias| weights.vectors[bias.0]);
                    launches.normed_product(all, input, norm, matrix, Product { bias, ..into(workspace.buffers[output.0]) });
                }
                Op::Gate { input, norm, matrix, output } => {
                    let gated = workspace.operands[output.0].of(all.phase);
                    launches.normed_product(all, input, norm, matrix, Product { gated, ..Product::default() });
                }
                Op::Attend(ref attend) => launches.attend(attend, caches.next().expect("each has a cache"), &program.ops[index..]),
                Op::Accumulate { input, matrix, residual } => {
                    let input = workspace.operands[input.0].of(all.phase);
                    launches.product(all, matrix, Ending::Accumulate, Product { input, ..into(workspace.buffers[residual.0]) });
                }
                Op::Sample { input, norm, matrix } => launches.sample(input, norm, matrix),
            }
        }
        let verdict = arguments::Verdict { step: workspace.step, entries: workspace.entries, ledger: workspace.ledger };
        launches.push(Kernel::new("verdict", 256), [weights.ledger.len(), 1, 1], verdict);
        launches.list
    }

    fn push(&mut self, kernel: Kernel, grid: [usize; 3], argument: impl bytemuck::Pod) {
        self.list.push(Launch { kernel, grid, argument: bytemuck::bytes_of(&argument).to_vec() });
    }

    fn ledger(&self, entry: usize) -> Address {
        self.workspace.ledger + 4 * entry as Address
    }

    fn turns(&mut self) {
        let (Workspace { step, frequencies, turns, .. }, rope) = (self.workspace, &self.program.rope);
        let pairs = rope.frequencies.len();
        let argument = arguments::Turns { step: *step, frequencies: *frequencies, turns: *turns, pairs: pairs as u32, magnitude: rope.magnitude };
        self.push(Kernel::new("turns", pairs.next_multiple_of(32)), [self.all.rows, 1, 1], argument);
    }

    fn embed(&mut self, table: Matrix, output: Buffer) {
        let (matrix, workspace) = (&self.weights.matrices[table.0], self.workspace);
        let Segment { tiles, sums, .. } = matrix.sweeps[0].segments[0];
        let (ledger, output) = (self.ledger(matrix.entry), workspace.buffers[output.0].values);
        let argument = arguments::Embed { step: workspace.step, last_sampled: workspace.last_sampled, tiles, sums, ledger, output };
        self.push(tiling::embed(matrix.sweeps[0].formats[0], matrix.tiles), [self.all.rows, 1, 1], argument);
    }

    fn normed_product(&mut self, extent: Extent, input: Buffer, norm: Norm, matrix: Matrix, mut product: Product) {
        let Rows { values, width, .. } = self.workspace.buffers[input.0];
        let weight = self.weights.vectors[norm.weight.0];
        let normed = Normed { values, weight, gather: extent.gather, epsilon: norm.epsilon, columns: width as u32 };
        if extent.phase == Phase::Decode && extent.rows == 1 {
            product.normed = normed;
        } else {
            product.input = self.workspace.normed[input.0].expect("it is an operation's input").of(extent.phase);
            let argument = arguments::Normalize { normed, output: product.input, rows: extent.count };
            self.push(tiling::normalize(extent.phase, self.weights.matrices[matrix.0].tiles), [extent.rows, 1, 1], argument);
        }
        self.product(extent, matrix, Ending::Store, product);
    }

    fn product(&mut self, extent: Extent, matrix: Matrix, ending: Ending, product: Product) {
        let matrix = &self.weights.matrices[matrix.0];
        for sweep in &matrix.sweeps {
            let ending = sweep.ending.unwrap_or(ending);
            let (kernel, shares, blocks) = if extent.phase == Phase::Decode {
                let (rows, norms) = (DECODE_SIZES[decode_size(extent.rows)], product.normed.values != 0);
                let (kernel, blocks) = self.target.decode_product(&sweep.formats, matrix.tiles, rows, norms);
                let shares = share_blocks(sweep, blocks);
                let blocks = shares.iter().sum();
                (kernel, shares, blocks)
            } else {
                let shares: Vec<_> = sweep.segments.iter().map(|segment| (segment.strips as usize).div_ceil(PREFILL_STRIPS)).collect();
                let (kernel, blocks) = self.target.prefill_product(&sweep.formats, matrix.tiles, ending, shares.iter().sum(), extent.rows);
                (kernel, shares, blocks)
            };
            let mut product = Product { rows: extent.count, ledger: self.ledger(matrix.entry), ending: ending as u32, batons: self.workspace.batons, launch: self.list.len() as u32 + 2, ..product };
            for (index, segment) in sweep.segments.iter().enumerate() {
                let first_share = shares[..index].iter().sum::<usize>() as u32;
                product.segments[index] = Segment { first_share, shares: shares[index] as u32, ..*segment };
            }
            self.push(kernel, [blocks, 1, 1], product);
        }
    }

    /// The first weights that `later` operations read, as many as are worth holding in the L2 cache.
    fn ahead(&self, later: &[Op]) -> [Ahead; 2] {
        let mut room = 0 as u64 * 1_000_000;
        let mut matrices = later.iter().filter_map(|op| match op {
            Op::Accumulate { matrix, .. } | Op::Gate { matrix, .. } => Some(&self.weights.matrices[matrix.0]),
            _ => None,
        });
        [(); 2].map(|()| {
            let Segment { tiles, sums, .. } = matrices.next().map(|matrix| matrix.sweeps[0].segments[0]).unwrap_or_default();
            let bytes = (sums - tiles).min(room);
            room -= bytes;
            Ahead { start: tiles, bytes }
        })
    }

    fn attend(&mut self, attend: &Attend, cache: &Cache, later: &[Op]) {
        let (workspace, heads, rows) = (self.workspace, attend.heads, self.all.rows);
        let norm = |index: usize| attend.norms.map_or((0, 0.0), |norms| (self.weights.vectors[norms[index].weight.0], norms[index].epsilon));
        let ((query_norm, query_epsilon), (key_norm, key_epsilon)) = (norm(0), norm(1));
        let qkv = workspace.buffers[attend.qkv.0];
        let argument = arguments::Attention {
            step: workspace.step,
            qkv: qkv.values,
            turns: workspace.turns,
            query_norm,
            key_norm,
            cache: cache.tiles,
            cache_sums: cache.sums,
            ledger: self.ledger(cache.entry),
            queries: workspace.queries,
            partials: workspace.partials,
            output: workspace.operands[attend.output.0].of(self.all.phase),
            ahead: self.ahead(later),
            qkv_pitch: qkv.pitch as u32,
            query_epsilon,
            key_epsilon,
            unused: 0,
        };
        let kernels = self.target.attention(heads, self.program.rope.frequencies.len());
        if self.all.phase == Phase::Decode {
            self.push(kernels.decode, [heads.kv, kernels.splits, rows], argument);
            self.push(kernels.merge, [heads.queries, rows, 1], argument);
        } else {
            let head_groups = (heads.queries + 2 * heads.kv).div_ceil(kernels.prefill_heads.threads / 32);
            let blocks = self.shape.lengths.iter().map(|rows| (rows * heads.group()).div_ceil(kernels.block_queries)).sum();
            self.push(kernels.prefill_heads, [rows, head_groups, 1], argument);
            self.push(kernels.prefill, [heads.kv, blocks, 1], argument);
        }
    }

    fn sample(&mut self, input: Buffer, norm: Norm, matrix: Matrix) {
        let (&Workspace { step, logits, slices, candidates, last_sampled, .. }, draws) = (self.workspace, self.shape.draws);
        if draws == 0 {
            return;
        }
        let [count, gather] = [offset_of!(Step, draw_count), offset_of!(Step, drawn_rows)].map(|offset| step + offset as Address);
        self.normed_product(Extent { phase: Phase::Decode, rows: draws, count, gather }, input, norm, matrix, into(logits));
        let (vocab, pitch) = (logits.width as u32, logits.pitch as u32);
        let argument = arguments::Sample { step, logits: logits.values, slices, candidates, last_sampled, vocab, pitch };
        let [scan, draw] = tiling::sampling();
        self.push(scan, [VOCABULARY_SLICES, draws, 1], argument);
        self.push(draw, [draws, 1, 1], argument);
    }
}

fn into(buffer: Rows) -> Product {
    Product { buffer: buffer.values, buffer_pitch: buffer.pitch as u32, ..Product::default() }
}

/// Hands out up to `blocks` blocks, each to the segment whose blocks have the most to read.
fn share_blocks(sweep: &Sweep, blocks: usize) -> Vec<usize> {
    let mut shares = vec![1; sweep.segments.len()];
    for _ in shares.len()..blocks {
        let strips = |index: usize| sweep.segments[index].strips as usize;
        let open = (0..shares.len()).filter(|&index| shares[index] < strips(index));
        let Some(busiest) = open.max_by_key(|&index| strips(index).div_ceil(shares[index]) * tile_bytes(sweep.formats[index])) else { break };
        shares[busiest] += 1;
    }
    shares
}
