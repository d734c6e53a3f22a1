//! Attention and Gated DeltaNet, for one row.

use half::f16;
use tandem_model::Delta;
use tandem_step::{Fault, KvType, PAGE_TOKENS};

use super::{Reference, dot, sigmoid, silu};
use crate::batch::Row;
use crate::checksum::checksum;
use crate::{Attend, Program, Recur};

/// A key or a value as the cache keeps it.
fn rounded(kv: KvType, head: &[f32]) -> Vec<f32> {
    let scale = head.iter().fold(f32::MIN_POSITIVE, |most, x| most.max(x.abs())) / 127.0;
    let round = |&x: &f32| match kv {
        KvType::F16 => f16::from_f32(x).to_f32(),
        KvType::Q8 => (x / scale).round_ties_even() * scale,
    };
    head.iter().map(round).collect()
}

impl Reference {
    pub(super) fn attend(
        &mut self,
        program: &Program,
        op: usize,
        attend: &Attend,
        row: Row,
        qkv: &[f32],
    ) -> Vec<f32> {
        let heads = attend.heads;
        let mut parts: Vec<Vec<f32>> = qkv.chunks(heads.size).map(<[f32]>::to_vec).collect();
        for (index, head) in parts[..heads.queries + heads.kv].iter_mut().enumerate() {
            if let Some([query_norm, key_norm]) = attend.norms {
                *head = self.normed(if index < heads.queries { query_norm } else { key_norm }, head);
            }
            let pairs = program.rope.frequencies.len();
            for (i, (cos, sin)) in program.rope.turns(row.position).enumerate() {
                (head[i], head[i + pairs]) =
                    (head[i] * cos - head[i + pairs] * sin, head[i + pairs] * cos + head[i] * sin);
            }
        }
        let place = |position: usize| (op, row.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
        let entry: Vec<f32> =
            parts[heads.queries..][..2 * heads.kv].iter().flat_map(|head| rounded(attend.kv, head)).collect();
        let sum = checksum(&entry);
        self.cache.insert(place(row.position), (entry, sum));

        let entries: Vec<_> =
            (0..=row.position).filter_map(|position| self.cache.get(&place(position))).collect();
        let mut output = Vec::new();
        for (index, query) in parts[..heads.queries].iter().enumerate() {
            let key = index / heads.group() * heads.size;
            let value = key + heads.kv * heads.size;
            let score = |entry: &[f32]| dot(query, entry[key..].iter().copied()) * attend.scale;
            let scores: Vec<f32> = entries.iter().map(|(entry, _)| score(entry)).collect();
            let most = scores.iter().copied().fold(f32::MIN, f32::max);
            let weights: Vec<f32> = scores.iter().map(|score| (score - most).exp()).collect();
            let total = dot(&weights, std::iter::repeat(1.0));
            let mean = |i| dot(&weights, entries.iter().map(|(entry, _)| entry[i])) / total;
            output.extend((value..value + heads.size).map(mean));
        }
        if attend.gated {
            let gates = &qkv[(heads.queries + 2 * heads.kv) * heads.size..];
            output.iter_mut().zip(gates).for_each(|(x, &gate)| *x *= sigmoid(gate));
        }
        if entries.len() <= row.position || entries.iter().any(|(entry, sum)| checksum(entry) != *sum) {
            self.report(Fault::Cache(attend.name.clone()));
        }
        output
    }

    pub(super) fn recur(&mut self, op: usize, recur: &Recur, row: Row, input: &[f32]) -> Vec<f32> {
        const SIZE: usize = Delta::HEAD_DIM;
        let (heads, [gates, alphas, betas, _]) = (recur.heads, Recur::columns(recur.heads));
        let history_values = (Delta::TAPS - 1) * heads.channels();
        let kept = self.states.remove(&(op, row.sequence.slot)).filter(|_| row.position > 0);
        if row.position > 0 && kept.as_ref().is_none_or(|(state, sum)| checksum(state) != *sum) {
            self.report(Fault::State(recur.name.clone()));
        }
        let mut state =
            kept.map_or_else(|| vec![0.0; history_values + heads.value_heads * SIZE * SIZE], |kept| kept.0);
        let (history, matrices) = state.split_at_mut(history_values);

        let (window, taps) = ([history, &input[..gates]].concat(), self.vector(recur.convolution));
        let convolve = |(channel, taps): (usize, &[f32])| {
            silu(dot(taps, window[channel..].iter().step_by(gates).copied()))
        };
        let mixed: Vec<f32> = taps.chunks(Delta::TAPS).enumerate().map(convolve).collect();
        history.copy_from_slice(&window[gates..]);
        let head = |index: usize| &mixed[index * SIZE..][..SIZE];
        let unit = |x: &[f32]| -> Vec<f32> {
            let length = (dot(x, x.iter().copied()) + 1e-6).sqrt();
            x.iter().map(|x| x / length).collect()
        };

        let (rates, biases, mut output) = (self.vector(recur.rate), self.vector(recur.bias), Vec::new());
        for (index, matrix) in matrices.chunks_mut(SIZE * SIZE).enumerate() {
            let (query, key) =
                (unit(head(heads.key_head(index))), unit(head(heads.key_heads + heads.key_head(index))));
            let alpha = input[alphas + index] + biases[index];
            let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
            let (decay, beta) = ((rates[index] * softplus).exp(), sigmoid(input[betas + index]));
            let mut result = Vec::new();
            // One column of the state for each element of the value.
            for (column, value) in matrix.chunks_mut(SIZE).zip(head(2 * heads.key_heads + index)) {
                column.iter_mut().for_each(|x| *x *= decay);
                let change = beta * (value - dot(column, key.iter().copied()));
                column.iter_mut().zip(&key).for_each(|(x, key)| *x += key * change);
                result.push(dot(column, query.iter().copied()) / (SIZE as f32).sqrt());
            }
            let normed = self.normed(recur.norm, &result);
            output.extend(normed.iter().zip(&input[gates + index * SIZE..]).map(|(x, &gate)| x * silu(gate)));
        }
        let sum = checksum(&state);
        self.states.insert((op, row.sequence.slot), (state, sum));
        output
    }
}
