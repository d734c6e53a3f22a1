//! The audit of a draw, from the logits that the device made.

use tandem_step::{Sampled, Sampling};

use super::judge::{Finding, Judge};
use crate::batch::Draw;
use crate::reference::plain::peak;

/// How far a device's own logarithms and sums may move a score, a log probability or a filter.
const SLACK: f32 = 1e-3;

impl Judge<'_> {
    pub fn draw(&self, logits: &[f32]) -> Finding {
        let (case, whole) = (&self.case, self.program.vocabulary_shares.is_empty());
        let Some(found) = case.sampled.filter(|_| whole) else { return Finding::that(true) };
        let asked =
            &case.sequence.draws[case.offset + case.sequence.draws.len() - case.sequence.tokens.len()];
        let draw = Draw {
            row: 0,
            slot: 0,
            position: case.position(),
            sampling: asked.sampling,
            steering: &asked.steering,
        };
        Finding::that(draw.sample(logits).is_some_and(|wanted| match wanted.token == found.token {
            true => same_logprobs(found, &wanted, SLACK + 4.0 * f32::EPSILON * peak(logits)),
            false => nearly_won(draw, logits, found.token),
        }))
    }
}

fn same_logprobs(found: &Sampled, wanted: &Sampled, slack: f32) -> bool {
    let (Some(found), Some(wanted)) = (&found.logprobs, &wanted.logprobs) else {
        return found.logprobs == wanted.logprobs;
    };
    let near = |a: f32, b: f32| (a - b).abs() <= slack;
    let top = found.top.iter().zip(&wanted.top).all(|(a, b)| a.0 == b.0 && near(a.1, b.1));
    top && found.top.len() == wanted.top.len() && near(found.chosen, wanted.chosen)
}

/// Whether `token` is drawn if its logit is a little larger, and the filters a little wider or narrower.
fn nearly_won(draw: Draw, logits: &[f32], token: u32) -> bool {
    let (mut logits, sampling) = (logits.to_vec(), draw.sampling);
    let Some(logit) = logits.get_mut(token as usize) else { return false };
    *logit += SLACK * sampling.temperature.max(0.1) + 4.0 * f32::EPSILON * logit.abs();
    [0.0, SLACK, -SLACK].into_iter().any(|wider| {
        let top_p = if sampling.top_p < 1.0 { (sampling.top_p + wider).max(0.0) } else { 1.0 };
        let sampling = Sampling { top_p, min_p: (sampling.min_p * (1.0 - wider)).min(1.0), ..sampling };
        Draw { sampling, ..draw }.sample(&logits).is_some_and(|sampled| sampled.token == token)
    })
}
