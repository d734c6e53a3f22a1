//! A batch as the device reads it, and the draws as it writes them. `device/step.cuh` has the same structures.

use bytemuck::{Pod, Zeroable};
use tandem_step::{DECODE_ROWS, Limits, Logprobs, MAX_TOP_LOGPROBS, Sampled};

use super::arguments::arguments;
use super::driver::Address;
use crate::Batch;

arguments! {
    Sequence { first_row: u32, rows: u32, start: u32, slot: u32, pages: u32, guesses: u32 }
    Draw { noise_key: u64, offsets: Address, slot: i32, temperature: f32, top_k: u32, top_p: f32, min_p: f32, logprobs: i32 }
    Drawn {
        token: u32, finite: u32, logits_sum: u32, logprob: f32, most: f32, log_total: f32,
        top_tokens: [u32; MAX_TOP_LOGPROBS], top_logprobs: [f32; MAX_TOP_LOGPROBS]
    }
    Step {
        results: Address, rows: u32, sequence_count: u32, draw_count: u32, exchanges: u32,
        drawn_rows: [u32; DECODE_ROWS], draws: [Draw; DECODE_ROWS], sequences: [Sequence; DECODE_ROWS]
    }
}

const HEAD_WORDS: usize = size_of::<Step>() / 4;
/// The words of the results that come before the ledger's.
pub(super) const DRAWN_WORDS: usize = DECODE_ROWS * size_of::<Drawn>() / 4;

pub(super) fn most_words(limits: Limits) -> usize {
    HEAD_WORDS + 2 * limits.rows + DECODE_ROWS * limits.pages
}

/// Completes `step` from the batch, and returns how many of `words` it filled. `offsets` locates a draw's steering.
pub(super) fn encode(
    batch: &Batch,
    mut step: Step,
    offsets: impl Fn(usize) -> Address,
    words: &mut [u32],
) -> usize {
    step.rows = batch.row_count() as u32;
    let (head, tail) = words.split_at_mut(HEAD_WORDS);
    let mut end = 2 * batch.row_count();
    for (index, (first_row, sequence, pages)) in batch.sequences().enumerate() {
        for (row, &token) in (first_row..).zip(&sequence.tokens) {
            tail[2 * row..][..2].copy_from_slice(&[token, index as u32]);
        }
        tail[end..][..pages.len()].copy_from_slice(pages);
        let (first_row, rows) = (first_row as u32, sequence.tokens.len() as u32);
        let &tandem_step::Sequence { start, slot, guesses, .. } = sequence;
        step.sequences[index] = Sequence { first_row, rows, start, slot, pages: end as u32, guesses };
        step.sequence_count += 1;
        end += pages.len();
    }
    for (index, draw) in batch.draws().enumerate() {
        let tandem_step::Sampling { temperature, top_k, top_p, min_p, logprobs, .. } = draw.sampling;
        let (slot, logprobs) = (draw.slot as i32, logprobs.map_or(-1, i32::from));
        let offsets = if draw.steering.is_none() { 0 } else { offsets(index) };
        step.draws[..index]
            .iter_mut()
            .filter(|earlier| earlier.slot == slot)
            .for_each(|earlier| earlier.slot = -1);
        step.draws[index] =
            Draw { noise_key: draw.noise_key(), offsets, slot, temperature, top_k, top_p, min_p, logprobs };
        step.drawn_rows[index] = draw.row as u32;
        step.draw_count += 1;
    }
    head.copy_from_slice(bytemuck::cast_slice(&[step]));
    HEAD_WORDS + end
}

impl Drawn {
    /// `None` if a logit was not finite. `alternatives` is what the draw asked for.
    pub fn sampled(&self, alternatives: Option<u8>) -> Option<Sampled> {
        let logprobs = alternatives.map(|count| {
            // A vocabulary that has too few tokens leaves the rest of the list at the lowest rank.
            let top = self
                .top_tokens
                .into_iter()
                .zip(self.top_logprobs)
                .take(count.into())
                .filter(|top| top.0 != u32::MAX);
            Logprobs { chosen: self.logprob, top: top.collect(), logits_sum: self.logits_sum }
        });
        (self.finite != 0).then_some(Sampled { token: self.token, logprobs })
    }
}
