//! Attention and DeltaNet, on the cache and the state that the fast kernels keep. A task is one head.

use half::f16;
use tandem_model::Delta;
use tandem_step::{Fault, KvType, PAGE_TOKENS};

use super::{Rows, write};
use crate::cpu::cache::Cache;
use crate::cpu::pass::Pass;
use crate::cpu::state::{Piece, SIZE, State};
use crate::reference::plain::{Attention, Recurrence};
use crate::{Attend, Recur};

/// Where one token's key or value lies in [`Cache::sheets`].
struct Place {
    first: usize,
    /// From one element to the next.
    stride: usize,
    /// The bytes of an element.
    width: usize,
    scale: Option<usize>,
}

/// The places of a position's key and value, and of its checksum.
fn places(cache: &Cache, head: usize, pages: &[u32], position: usize) -> ([Place; 2], usize) {
    let (page, token) = (pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
    let ([keys, values], width) = (cache.sides(head, page), if cache.kv == KvType::Q8 { 1 } else { 2 });
    let places =
        [(keys, token, PAGE_TOKENS), (values, token * cache.size, 1)].map(|(side, first, stride)| Place {
            first: side.start + first * width,
            stride: stride * width,
            width,
            scale: (cache.kv == KvType::Q8).then_some(side.start + PAGE_TOKENS * cache.size + 4 * token),
        });
    (places, cache.first_token(head, page) + token)
}

/// What the bytes at these places add to the sum of their sheet's words.
fn share(cache: &Cache, places: &[Place; 2]) -> u32 {
    let bytes = places.iter().flat_map(|place| {
        let elements = (place.first..).step_by(place.stride).take(cache.size).map(|at| at..at + place.width);
        elements.chain(place.scale.map(|at| at..at + 4)).flatten()
    });
    bytes.fold(0, |sum, at| sum.wrapping_add(u32::from(cache.sheets[at]) << (at % 4 * 8)))
}

/// Fills `entry` with a position's key and then its value.
pub fn read_entry(cache: &Cache, head: usize, pages: &[u32], position: usize, entry: &mut [f32]) {
    for (place, values) in places(cache, head, pages, position).0.iter().zip(entry.chunks_mut(cache.size)) {
        let scale = place.scale.map(|at| bytemuck::pod_read_unaligned::<f32>(&cache.sheets[at..at + 4]));
        for (value, bytes) in values.iter_mut().zip(cache.sheets[place.first..].chunks(place.stride)) {
            *value = match scale {
                Some(scale) => scale * f32::from(bytes[0].cast_signed()),
                None => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const(),
            };
        }
    }
}

fn write_entry(cache: &mut Cache, head: usize, pages: &[u32], position: usize, entry: &[f32]) {
    let (places, sum) = places(cache, head, pages, position);
    for (place, values) in places.iter().zip(entry.chunks(cache.size)) {
        // In this order NaN is the largest, so it reaches the scale.
        let scale = values.iter().map(|value| value.abs()).chain([f32::MIN_POSITIVE]).max_by(f32::total_cmp);
        let scale = scale.unwrap_or_default() / 127.0;
        if let Some(at) = place.scale {
            cache.sheets[at..at + 4].copy_from_slice(&scale.to_le_bytes());
        }
        for (&value, bytes) in values.iter().zip(cache.sheets[place.first..].chunks_mut(place.stride)) {
            match cache.kv {
                KvType::Q8 => bytes[0] = ((value / scale).round_ties_even() as i8).cast_unsigned(),
                KvType::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            }
        }
    }
    cache.sums[sum] = share(cache, &places);
}

/// Where the element that a recording has at `index` lies in a matrix's strips.
fn in_strips(index: usize) -> usize {
    const WIDTH: usize = size_of::<Piece>() / size_of::<f32>();
    let (value, key) = (index / SIZE, index % SIZE);
    (value / WIDTH * SIZE + key) * WIDTH + value % WIDTH
}

/// A value head's state, as in [`crate::Recording::Recur`].
pub fn read_state(state: &State, slot: usize, head: usize) -> Vec<f32> {
    let histories = Recur::channels(state.heads, head).map(|channel| state.histories.get(slot, channel));
    let history =
        (0..Delta::TAPS - 1).flat_map(|age| histories.map(|history| history[age].as_flattened())).flatten();
    let matrix: &[f32] = bytemuck::cast_slice(state.matrices.get(slot, head));
    history.copied().chain((0..SIZE * SIZE).map(|index| matrix[in_strips(index)])).collect()
}

fn write_state(state: &mut State, slot: usize, head: usize, values: &[f32]) {
    let (history, matrix) = values.split_at(Recurrence::HISTORY);
    for (kind, channel) in Recur::channels(state.heads, head).into_iter().enumerate() {
        state.histories.change(slot, channel, |stored| {
            for (stored, row) in stored.iter_mut().zip(history.chunks(Recurrence::CHANNELS)) {
                stored.as_flattened_mut().copy_from_slice(&row[kind * SIZE..][..SIZE]);
            }
        });
    }
    state.matrices.change(slot, head, |strips| {
        let stored: &mut [f32] = bytemuck::cast_slice_mut(strips);
        matrix.iter().enumerate().for_each(|(index, &value)| stored[in_strips(index)] = value);
    });
}

impl Pass<'_> {
    /// The result before its gate of each row and query head, from what the cache holds.
    pub fn attend_plainly(&mut self, attention: &Attention, heads: &[(usize, usize)]) -> Rows {
        let (attend, cache) = (attention.attend, &self.scratch.caches[self.cache]);
        let (qkv, width) = (&self.scratch.buffers[attend.qkv.0], self.program.buffers[attend.qkv.0]);
        self.pool.map(heads.len(), |task| {
            let ((index, head), row) = (heads[task], self.rows[heads[task].0]);
            attention.attend(&qkv[index * width..][..width], head, row.position, |position, entry| {
                read_entry(cache, head / attend.heads.group(), row.pages, position, entry)
            })
        })
    }

    pub(super) fn plain_attention(&mut self, attend: &Attend) {
        let norms = attend.norms.map(|norms| norms.map(|norm| self.verdict.vector(norm.weight)));
        let (attention, rows, heads) =
            (Attention { attend, rope: &self.program.rope, norms }, self.rows, attend.heads);
        for (index, row) in rows.iter().enumerate() {
            for head in 0..heads.kv {
                let entry = attention.entry(self.row(attend.qkv, index), head, row.position);
                write_entry(&mut self.scratch.caches[self.cache], head, row.pages, row.position, &entry);
            }
        }
        let all: Vec<_> =
            (0..rows.len()).flat_map(|row| (0..heads.queries).map(move |head| (row, head))).collect();
        let mut results = self.attend_plainly(&attention, &all);
        for (&(row, head), result) in all.iter().zip(&mut results) {
            attention.gate(self.row(attend.qkv, row), head, result);
        }
        write(&mut self.scratch.operands[attend.output.0], &results);

        let (cache, runs) = (&self.scratch.caches[self.cache], &self.scratch.recurrence.runs);
        let intact = self.pool.map(runs.len() * heads.kv, |task| {
            let last = rows[runs[task / heads.kv].rows.end - 1];
            let mut tokens =
                (0..=last.position).map(|position| places(cache, task % heads.kv, last.pages, position));
            tokens.all(|(places, sum)| share(cache, &places) == cache.sums[sum])
        });
        self.verdict.require(!intact.contains(&false), Fault::Cache, &attend.name);
    }

    pub(super) fn plain_recurrence(&mut self, recur: &Recur) {
        let [convolution, rate, bias, norm] = [recur.convolution, recur.rate, recur.bias, recur.norm.weight]
            .map(|vector| self.verdict.vector(vector));
        let (recurrence, heads) =
            (Recurrence { recur, convolution, rate, bias, norm }, recur.heads.value_heads);
        let (state, input) = (&mut self.scratch.states[self.state], &self.scratch.buffers[recur.input.0]);
        for run in &self.scratch.recurrence.runs {
            self.verdict.require(run.start == 0 || state.intact(run.slot), Fault::State, &recur.name);
            let results = self.pool.map(heads, |head| {
                let mut values = if run.start == 0 {
                    vec![0.0; Recurrence::STATE]
                } else {
                    read_state(state, run.slot, head)
                };
                let rows =
                    input.chunks(Recur::columns(recur.heads)[3]).skip(run.rows.start).take(run.rows.len());
                let (mut inputs, mut outputs) = (rows.map(|row| recurrence.inputs(row, head)), Vec::new());
                outputs.extend(
                    inputs.by_ref().take(run.sure).map(|inputs| recurrence.step(head, &inputs, &mut values)),
                );
                let kept = values.clone();
                outputs.extend(inputs.map(|inputs| recurrence.step(head, &inputs, &mut values)));
                (outputs, kept)
            });
            for (head, (outputs, kept)) in results.iter().enumerate() {
                write_state(state, run.slot, head, kept);
                for (row, output) in run.rows.clone().zip(outputs) {
                    self.scratch.operands[recur.output.0][(row * heads + head) * SIZE..][..SIZE]
                        .copy_from_slice(output);
                }
            }
        }
    }
}
