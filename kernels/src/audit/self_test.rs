//! The batches on which a program is audited before it serves.

use fastrand::Rng;
use tandem_step::{Limits, Phase, Sampling, Sequence, Step};

/// Each leaves a tile ragged, and the decode steps fall in each class of rows that has kernels of its own. They
/// depend on nothing that differs between ranks, and fit one page.
const BATCHES: [(Phase, usize); 4] =
    [(Phase::Prefill, 19), (Phase::Decode, 1), (Phase::Decode, 3), (Phase::Decode, 9)];

/// One sequence's steps, each with `width` random activations for each row.
pub fn steps(limits: Limits, vocab: usize, width: usize) -> impl Iterator<Item = (Step, Vec<f32>)> {
    let (mut rng, mut next) = (Rng::with_seed(0), 0);
    BATCHES.into_iter().map(move |(phase, rows)| {
        let rows = rows.min(limits.rows);
        let start = next;
        next += rows as u32;
        let filtered =
            Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.01, seed: 1, logprobs: Some(3) };
        let draws = if phase == Phase::Prefill { 1 } else { rows };
        let sequence = Sequence {
            start,
            tokens: (0..rows).map(|_| rng.u32(..vocab as u32)).collect(),
            new_pages: if start == 0 { vec![0] } else { Vec::new() },
            draws: [Sampling::GREEDY, filtered].into_iter().cycle().take(draws).map(Into::into).collect(),
            ..Sequence::default()
        };
        (Step::new(phase, vec![sequence]), (0..rows * width).map(|_| rng.f32() - 0.5).collect())
    })
}
