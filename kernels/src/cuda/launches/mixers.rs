//! The launches for attention and for Gated DeltaNet.

use tandem_step::{DECODE_ROWS, Phase};

use super::Launches;
use crate::cuda::arguments;
use crate::cuda::tiling::{self, AttentionKind, DELTA_CHUNK, Kernel};
use crate::cuda::workspace::{Kept, Workspace};
use crate::{Attend, Recur, Tap};

impl Launches<'_> {
    pub(super) fn turns(&mut self) {
        let (&Workspace { step, frequencies, turns, .. }, rope) = (self.workspace, &self.program.rope);
        let pairs = rope.frequencies.len();
        let argument =
            arguments::Turns { step, frequencies, turns, pairs: pairs as u32, magnitude: rope.magnitude };
        self.push(Kernel::new("turns", pairs.next_multiple_of(32)), [self.all.rows, 1, 1], argument);
    }

    pub(super) fn attention(
        &self,
        attend: &Attend,
        cache: &Kept,
    ) -> (tiling::Attention, arguments::Attention) {
        let (workspace, &Attend { heads, kv, scale, gated, .. }) = (self.workspace, attend);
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
            prefill: (self.all.phase == Phase::Prefill).into(),
            ..Default::default()
        };
        let rope_pairs = self.program.rope.frequencies.len();
        (self.target.attention(AttentionKind { heads, kv, rope_pairs, scale, gated }), argument)
    }

    /// Computes one head of one row again, after the operation has run. The caller fills in `audit`.
    pub fn audit(&self, attend: &Attend, tap: Tap) -> ([(Kernel, [usize; 3]); 2], arguments::Attention) {
        let (tiling::Attention { plain: [_, attention, merge], .. }, argument) =
            self.attention(attend, &self.workspace.kept[tap.op]);
        // One row has the room of them all, and takes enough to keep a large card busy.
        let splits = self.target.plain_splits(attend.heads) * attend.heads.kv.min(DECODE_ROWS);
        let (audited_row, audited_head) = (tap.row as u32, tap.head as u32);
        let argument = arguments::Attention { splits: splits as u32, audited_row, audited_head, ..argument };
        ([(attention, [1, splits, 1]), (merge, [1; 3])], argument)
    }

    pub(super) fn attend(&mut self, attend: &Attend, cache: &Kept) {
        let ((kernels, argument), heads, rows) = (self.attention(attend, cache), attend.heads, self.all.rows);
        if self.target.portable {
            let [store, attention, merge] = kernels.plain;
            let splits = if self.all.phase == Phase::Decode { self.target.plain_splits(heads) } else { 0 };
            let argument = arguments::Attention { splits: splits as u32, ..argument };
            self.push(store, [rows, 2 * heads.kv, 1], argument);
            self.push(attention, [rows, splits.max(1), heads.kv], argument);
            if splits > 0 {
                self.push(merge, [rows, heads.queries, 1], argument);
            }
        } else if self.all.phase == Phase::Decode {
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
            slot_states: workspace.slot_states as u32,
            prefill: (self.all.phase == Phase::Prefill).into(),
        };
        let ([plain, decode, chunks, scan, outputs], lengths) = (tiling::delta(heads), &self.shape.lengths);
        if self.target.portable || self.all.phase == Phase::Decode {
            let whole = if self.target.portable { plain } else { decode };
            return self.push(whole, [heads.value_heads, lengths.len(), 1], argument);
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
