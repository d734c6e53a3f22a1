//! The launches for attention and for Gated DeltaNet.

use tandem_step::Phase;

use super::Launches;
use crate::cuda::arguments;
use crate::cuda::tiling::{self, DELTA_CHUNK, Kernel};
use crate::cuda::workspace::{Kept, Workspace};
use crate::{Attend, Recur};

impl Launches<'_> {
    pub(super) fn turns(&mut self) {
        let (&Workspace { step, frequencies, turns, .. }, rope) = (self.workspace, &self.program.rope);
        let pairs = rope.frequencies.len();
        let argument =
            arguments::Turns { step, frequencies, turns, pairs: pairs as u32, magnitude: rope.magnitude };
        self.push(Kernel::new("turns", pairs.next_multiple_of(32)), [self.all.rows, 1, 1], argument);
    }

    pub(super) fn attend(&mut self, attend: &Attend, cache: &Kept) {
        let (workspace, heads, rows) = (self.workspace, attend.heads, self.all.rows);
        let norm = |index: usize| {
            attend
                .norms
                .map_or((0, 0.0), |norms| (self.weights.vectors[norms[index].weight.0], norms[index].epsilon))
        };
        let ((query_norm, query_epsilon), (key_norm, key_epsilon)) = (norm(0), norm(1));
        let qkv = workspace.buffers[attend.qkv.0];
        let argument = arguments::Attention {
            step: workspace.step,
            qkv: qkv.values,
            turns: workspace.turns,
            query_norm,
            key_norm,
            cache: cache.values,
            cache_sums: cache.sums,
            ledger: self.ledger(cache.entry),
            queries: workspace.queries,
            partials: workspace.partials,
            output: workspace.operands[attend.output.0].of(self.all.phase),
            qkv_pitch: qkv.pitch as u32,
            query_epsilon,
            key_epsilon,
            unused: 0,
        };
        let kernels =
            self.target.attention(heads, self.program.rope.frequencies.len(), attend.scale, attend.gated);
        if self.all.phase == Phase::Decode {
            self.push(kernels.decode, [heads.kv, kernels.splits, rows], argument);
            self.push(kernels.merge, [heads.queries, rows, 1], argument);
        } else {
            let head_groups = (heads.queries + 2 * heads.kv).div_ceil(kernels.prefill_heads.threads / 32);
            let blocks = self
                .shape
                .lengths
                .iter()
                .map(|rows| (rows * heads.group()).div_ceil(kernels.block_queries))
                .sum();
            self.push(kernels.prefill_heads, [rows, head_groups, 1], argument);
            self.push(kernels.prefill, [heads.kv, blocks, 1], argument);
        }
    }

    pub(super) fn recur(&mut self, recur: &Recur, states: &Kept) {
        let (workspace, heads, vectors) = (self.workspace, recur.heads, &self.weights.vectors);
        let input = workspace.buffers[recur.input.0];
        let argument = arguments::Delta {
            step: workspace.step,
            input: input.values,
            taps: vectors[recur.convolution.0],
            rate: vectors[recur.rate.0],
            bias: vectors[recur.bias.0],
            norm: vectors[recur.norm.weight.0],
            states: states.values,
            ledger: self.ledger(states.entry),
            key_chunks: workspace.key_chunks,
            value_chunks: workspace.value_chunks,
            results: workspace.delta_results,
            output: workspace.operands[recur.output.0].of(self.all.phase),
            pitch: input.pitch as u32,
            epsilon: recur.norm.epsilon,
        };
        let ([decode, chunks, scan, outputs], lengths) = (tiling::delta(heads), &self.shape.lengths);
        if self.all.phase == Phase::Decode {
            return self.push(decode, [heads.value_heads, lengths.len(), 1], argument);
        }
        let tile_groups = heads.value_heads.div_ceil(2 * outputs.threads / 32);
        self.push(
            chunks,
            [lengths.iter().map(|rows| rows.div_ceil(DELTA_CHUNK)).sum(), heads.key_heads, 1],
            argument,
        );
        self.push(scan, [2 * heads.value_heads, lengths.len(), 1], argument);
        self.push(outputs, [self.all.rows, tile_groups, 1], argument);
    }
}
