//! Attention and Gated DeltaNet, with the caches and states that they keep.

use tandem_model::{Delta, Rope};
use tandem_step::{Fault, PAGE_TOKENS};

use super::plain::{Attention, Recurrence, rounded};
use super::{Reference, Rows};
use crate::checksum::checksum;
use crate::{Attend, Batch, Recording, Recur, Tap};

impl Reference {
    /// `actual` is what is computed, which only damage makes differ from `attend`.
    pub(super) fn attend(
        &mut self,
        rope: &Rope,
        (op, attend, actual): (usize, &Attend, &Attend),
        batch: &Batch,
        inputs: &Rows,
        taps: &[Tap],
    ) -> Rows {
        let norms =
            [attend, actual].map(|op| op.norms.map(|norms| norms.map(|norm| self.vector(norm.weight))));
        let [own, actual] = [(attend, &norms[0]), (actual, &norms[1])].map(|(attend, norms)| Attention {
            attend,
            rope,
            norms: norms.as_ref().map(|norms| norms.each_ref().map(Vec::as_slice)),
        });
        let (heads, mut outputs, mut recordings) = (attend.heads, Vec::new(), vec![None; taps.len()]);
        for (index, (row, qkv)) in batch.rows().zip(inputs).enumerate() {
            let place = |position: usize| (op, row.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
            let exact: Vec<f32> =
                (0..heads.kv).flat_map(|head| actual.entry(qkv, head, row.position)).collect();
            let entry: Vec<f32> =
                exact.chunks(heads.size).flat_map(|head| rounded(attend.kv, head)).collect();
            let sum = checksum(&entry);
            self.cache.insert(place(row.position), (entry, sum));

            let entries: Vec<_> =
                (0..=row.position).map(|position| self.cache.get(&place(position))).collect();
            let entry = |position: usize, head: usize| {
                entries[position]
                    .map(|(entry, _)| &entry[head / heads.group() * 2 * heads.size..][..2 * heads.size])
            };
            let result = |attention: &Attention, head: usize| {
                attention.attend(qkv, head, row.position, |position, to| {
                    entry(position, head).into_iter().for_each(|entry| to.copy_from_slice(entry));
                })
            };
            let mut output: Vec<f32> = (0..heads.queries).flat_map(|head| result(&actual, head)).collect();
            output
                .chunks_mut(heads.size)
                .enumerate()
                .for_each(|(head, result)| actual.gate(qkv, head, result));
            for (tap, recording) in taps.iter().zip(&mut recordings).filter(|(tap, _)| tap.row == index) {
                *recording = Some(Recording::Attend {
                    qkv: qkv.clone(),
                    entry: entry(row.position, tap.head).expect("it was just written").to_vec(),
                    plain: result(&own, tap.head),
                    output: output[tap.head * heads.size..][..heads.size].to_vec(),
                });
            }
            if !entries.iter().all(|entry| entry.is_some_and(|(entry, sum)| checksum(entry) == *sum)) {
                self.mismatch(Fault::Cache(attend.name.clone()));
            }
            outputs.push(output);
        }
        self.output.recordings.extend(recordings.into_iter().flatten());
        outputs
    }

    pub(super) fn recur(
        &mut self,
        op: usize,
        recur: &Recur,
        batch: &Batch,
        inputs: &Rows,
        taps: &[Tap],
    ) -> Rows {
        let [convolution, rate, bias, norm] =
            &[recur.convolution, recur.rate, recur.bias, recur.norm.weight].map(|vector| self.vector(vector));
        let recurrence = Recurrence { recur, convolution, rate, bias, norm };
        let (mut outputs, mut recordings) = (vec![Vec::new(); inputs.len()], vec![None; taps.len()]);
        for (first, sequence, _) in batch.sequences() {
            let kept = self.states.remove(&(op, sequence.slot)).filter(|_| sequence.start > 0);
            if sequence.start > 0 && kept.as_ref().is_none_or(|(states, sum)| checksum(states) != *sum) {
                self.mismatch(Fault::State(recur.name.clone()));
            }
            let mut states =
                kept.map_or_else(|| vec![0.0; recur.heads.value_heads * Recurrence::STATE], |kept| kept.0);
            let rows = first..first + sequence.tokens.len();
            for (head, kept) in states.chunks_mut(Recurrence::STATE).enumerate() {
                let (before, mut state) = (kept.to_vec(), kept.to_vec());
                for row in rows.clone() {
                    outputs[row].extend(recurrence.step(
                        head,
                        &recurrence.inputs(&inputs[row], head),
                        &mut state,
                    ));
                    if row + 1 + sequence.guesses as usize == rows.end {
                        kept.copy_from_slice(&state);
                    }
                }
                let tapped = taps.iter().zip(&mut recordings);
                for (_, recording) in tapped.filter(|(tap, _)| tap.head == head && rows.contains(&tap.row)) {
                    *recording = Some(Recording::Recur {
                        inputs: rows.clone().flat_map(|row| recurrence.inputs(&inputs[row], head)).collect(),
                        state: [before.clone(), kept.to_vec()],
                        output: rows
                            .clone()
                            .flat_map(|row| outputs[row][head * Delta::HEAD_DIM..].to_vec())
                            .collect(),
                    });
                }
            }
            let sum = checksum(&states);
            self.states.insert((op, sequence.slot), (states, sum));
        }
        self.output.recordings.extend(recordings.into_iter().flatten());
        outputs
    }
}
