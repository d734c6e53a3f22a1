//! The launches of attention and of Gated DeltaNet.

use std::ops::Range;

use tandem_model::Delta;
use tandem_step::{KvType, Phase};

use super::{Arguments, Count, Extent, Launches, ONE, arguments, bits, each, fixed};
use crate::wgpu::shaders::{Data, Kernel, Tier};
use crate::wgpu::workspace::Word;
use crate::{Attend, Heads, Op, Recur};

/// The workgroups that share a key-value head's pages in decode.
const SPLITS: usize = 32;

impl Launches<'_> {
    /// The arguments of `device/kept.wgsl`.
    fn of_piece(&self, heads: &Range<usize>) -> Arguments {
        let (record, entry) =
            (self.workspace.kept[self.op].record, self.workspace.address(Word::Kept(self.op)));
        arguments![first_head: heads.start, heads: heads.len(), record, entry]
    }

    fn of_attention(&self, attend: &Attend, heads: &Range<usize>) -> Arguments {
        let (qkv, qkv_pitch) = self.buffer(attend.qkv);
        let [[query_norm, query_epsilon], [key_norm, key_epsilon]] = (attend.norms)
            .map_or([[0; 2]; 2], |norms| norms.map(|norm| [self.vector(norm.weight), bits(norm.epsilon)]));
        let arguments = arguments![
            qkv, qkv_pitch, queries: attend.heads.queries, kv_heads: attend.heads.kv, group: attend.heads.group(),
            query_norm, query_epsilon, key_norm, key_epsilon, pairs: self.program.rope.frequencies.len(),
            scale: bits(attend.scale),
        ];
        [arguments, self.of_piece(heads)].concat()
    }

    fn cache_kernel(&self, attend: &Attend, name: &'static str, threads: usize) -> Kernel {
        let (constants, switches) =
            (vec![("SIZE", attend.heads.size)], vec![("Q8", attend.kv == KvType::Q8)]);
        Kernel { data: Data::Kept, constants, switches, ..self.kernel(name, threads, &["cache"]) }
    }

    pub fn attend(&mut self, attend: &Attend) {
        let Op::Attend(own) = &self.program.ops[self.op] else {
            unreachable!("a replacement is of its kind")
        };
        let (Heads { queries, kv, size }, group) = (attend.heads, attend.heads.group());
        let splits = if self.phase == Phase::Decode && !self.plain { SPLITS } else { 1 };
        let turned = self.scratch.take(self.rows() * queries * size);
        let parts = self.scratch.take(self.rows() * queries * splits * (size + 4));
        // A thread weighs four elements for four queries.
        let fours = (1024 / size).min(if self.phase == Phase::Decode { group.div_ceil(4).min(8) } else { 8 });
        let mut flash = self.cache_kernel(attend, "attention", 256);
        flash
            .constants
            .extend([("FOURS", fours), ("QUAD_FOURS", if attend.kv == KvType::Q8 { 4 } else { 2 })]);
        let plain = Kernel { tier: Tier::PLAIN, ..self.cache_kernel(attend, "plain_attention", 256) };
        for (heads, data) in &self.workspace.kept[self.op].pieces {
            let plainly = |tapped| arguments![parts, first_row: 0, first_query: heads.start * group, tapped];
            let for_taps = [self.of_attention(own, heads), plainly(self.workspace.tapped)].concat();
            self.part.occasional.push(self.launch(plain.clone(), Some(data), [ONE; 3], for_taps));

            let shared = self.of_attention(attend, heads);
            let arguments = [shared.clone(), arguments![turned, parts, splits]].concat();
            let grid = [each(Count::Rows), fixed(group + 1), fixed(heads.len())];
            self.push(self.cache_kernel(attend, "heads", 64), Some(data), grid, arguments.clone());
            if self.plain {
                let grid = [each(Count::Rows), fixed(heads.len() * group), ONE];
                self.push(plain.clone(), Some(data), grid, [shared, plainly(0)].concat());
            } else {
                let tiles = Extent(Count::Longest, group, 4 * fours);
                let grid = [tiles, fixed(heads.len()), Extent(Count::Sequences, splits, 1)];
                self.push(flash.clone(), Some(data), grid, arguments);
            }
        }
        let ((qkv, qkv_pitch), output) = (self.buffer(attend.qkv), self.workspace.operands[attend.output.0]);
        let gates = if attend.gated { qkv + (queries + 2 * kv) * size } else { 0 };
        let arguments = [arguments![parts, splits, size, gates, qkv_pitch], self.emitting(output)].concat();
        let grid = [each(Count::Rows), fixed(output.width.div_ceil(16 * 64)), ONE];
        self.push(self.kernel("merge", 64, &["operand"]), None, grid, arguments);
    }

    pub fn recur(&mut self, recur: &Recur) {
        let (Delta { key_heads, value_heads, tiled }, [gates, alphas, betas, _]) =
            (recur.heads, Recur::columns(recur.heads));
        let ((input, input_pitch), output) =
            (self.buffer(recur.input), self.workspace.operands[recur.output.0]);
        let results = self.scratch_rows(1, output.width);
        let [convolution, rate, bias, norm] =
            [recur.convolution, recur.rate, recur.bias, recur.norm.weight].map(|vector| self.vector(vector));
        let [delta, copy] = ["delta", "copy_state"]
            .map(|name| Kernel { data: Data::Kept, ..self.kernel(name, Delta::HEAD_DIM, &[]) });
        for (heads, data) in &self.workspace.kept[self.op].pieces {
            let arguments = [arguments![source_slot: 0, target_slot: 0], self.of_piece(heads)].concat();
            self.part.occasional.push(self.launch(
                copy.clone(),
                Some(data),
                [fixed(heads.len()), ONE, ONE],
                arguments,
            ));
            let arguments = arguments![
                input, input_pitch, output: results.start, key_heads, value_heads, tiled: tiled.into(),
                gates, alphas, betas, convolution, rate, bias, norm, epsilon: bits(recur.norm.epsilon),
            ];
            let grid = [each(Count::Sequences), fixed(heads.len()), ONE];
            self.push(delta.clone(), Some(data), grid, [arguments, self.of_piece(heads)].concat());
        }
        self.activate(results, 0, output, 1, 0..1);
    }
}
