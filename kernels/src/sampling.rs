//! Drawing a token on the host. This defines sampling: device kernels follow it.
//!
//! The filters come down to one threshold on the logits. Among the tokens that reach it, the draw is the
//! largest `logit / temperature + noise`, with Gumbel noise that is a function of seed, position and token.
//! So no state is kept, and a replay or another batch draws the same token.

use std::cmp::Ordering;

use tandem_step::{Logprobs, Sampled};

use crate::batch::Draw;
use crate::checksum::checksum;

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The seed that has at each position the noise that `seed` has `ahead` positions later.
pub fn shifted_seed(seed: u64, ahead: u64) -> u64 {
    // The inverse of `mix`.
    let bits = mix(seed).wrapping_add(GOLDEN.wrapping_mul(ahead));
    let bits = (bits ^ bits >> 31 ^ bits >> 62).wrapping_mul(0x3196_42b2_d24d_8ec3);
    let bits = (bits ^ bits >> 27 ^ bits >> 54).wrapping_mul(0x96de_1b17_3f11_9089);
    bits ^ bits >> 30 ^ bits >> 60
}

impl Draw<'_> {
    /// What the noise of every token in this draw comes from.
    pub fn noise_key(&self) -> u64 {
        mix(mix(self.sampling.seed).wrapping_add(GOLDEN.wrapping_mul(self.position as u64 + 1)))
    }

    /// `None` if a logit is not finite.
    pub fn sample(&self, logits: &[f32]) -> Option<Sampled> {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return None;
        }
        let token = if self.steering.is_none() {
            self.choose(logits)
        } else {
            let mut steered = vec![0.0; logits.len()];
            self.steering.offsets(&mut steered);
            steered.iter_mut().zip(logits).for_each(|(offset, logit)| *offset += logit);
            self.choose(&steered)
        };
        let logprobs = self.sampling.logprobs.map(|count| {
            let most = logits.iter().copied().fold(f32::MIN, f32::max);
            let total = logits.iter().map(|logit| f64::from((logit - most).exp())).sum::<f64>();
            let logprob = |token: usize| logits[token] - most - total.ln() as f32;
            let top = largest(logits, count.into()).into_iter().map(|token| (token as u32, logprob(token)));
            Logprobs { chosen: logprob(token), top: top.collect(), logits_sum: checksum(logits) }
        });
        Some(Sampled { token: token as u32, logprobs })
    }

    fn choose(&self, logits: &[f32]) -> usize {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let likeliest = logits.iter().position(|&logit| logit == most).expect("a token is allowed");
        if self.sampling.temperature > 0.0 { self.with_noise(logits, likeliest) } else { likeliest }
    }

    fn with_noise(&self, logits: &[f32], likeliest: usize) -> usize {
        let (most, key) = (logits[likeliest], self.noise_key());
        let threshold = self.threshold(logits, most);
        let bits = |token: usize| (mix(key.wrapping_add(GOLDEN.wrapping_mul(token as u64))) >> 32) as u32;
        let gumbel = |bits: u32| -(-(-((bits as f32 + 0.5) / 2f32.powi(32)).min(0.999_999_94)).ln_1p()).ln();
        let mut best = (gumbel(bits(likeliest)), likeliest);
        for (token, logit) in logits.iter().enumerate().filter(|(_, logit)| **logit >= threshold) {
            let (scaled, bits) = ((logit - most) / self.sampling.temperature, bits(token));
            // The noise is below ln 2 for each leading zero, and one more. Most tokens lose on that alone.
            if scaled + (bits.leading_zeros() + 1) as f32 * 0.7 > best.0 && scaled + gumbel(bits) > best.0 {
                best = (scaled + gumbel(bits), token);
            }
        }
        best.1
    }

    /// The smallest logit that may be drawn.
    fn threshold(&self, logits: &[f32], most: f32) -> f32 {
        let tandem_step::Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let mut threshold = largest(logits, top_k as usize).last().map_or(f32::MIN, |&token| logits[token]);
        if top_p < 1.0 {
            let weight = |logit: f32| f64::from(((logit - most) / temperature).exp());
            let mut kept: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= threshold).collect();
            let total: f64 = kept.iter().map(|&logit| weight(logit)).sum();
            // Tokens this light cannot make up the rest between them, so they need not be sorted.
            let light = most + temperature * (total as f32 * (1.0 - top_p) / kept.len() as f32).ln().min(0.0);
            kept.retain(|&logit| logit >= light);
            kept.sort_unstable_by(|a, b| b.total_cmp(a));
            let mut mass = 0.0;
            for logit in kept {
                (threshold, mass) = (logit, mass + weight(logit));
                if mass >= f64::from(top_p) * total {
                    break;
                }
            }
        }
        if min_p > 0.0 { threshold.max(most + temperature * min_p.ln()) } else { threshold }
    }
}

/// The tokens with the `count` largest logits, largest first.
fn largest(logits: &[f32], count: usize) -> Vec<usize> {
    if count == 0 {
        return Vec::new();
    }
    let order =
        |a: &usize, b: &usize| logits[*b].partial_cmp(&logits[*a]).unwrap_or(Ordering::Equal).then(a.cmp(b));
    let (mut tokens, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        if logit > floor {
            tokens.push(token);
            if tokens.len() / 2 == count {
                floor = logits[*tokens.select_nth_unstable_by(count - 1, order).1];
                tokens.truncate(count);
            }
        }
    }
    tokens.sort_unstable_by(order);
    tokens.truncate(count);
    tokens
}

#[cfg(test)]
mod tests {
    use tandem_step::Sampling;

    use super::*;

    const PROBABILITIES: [f32; 5] = [0.05, 0.4, 0.1, 0.3, 0.15];

    #[test]
    fn a_shifted_seed_has_the_noise_of_a_later_position() {
        let key = |seed, position| {
            let sampling = Sampling { seed, ..Sampling::GREEDY };
            Draw { row: 0, slot: 0, position, sampling, steering: &Default::default() }.noise_key()
        };
        (0..100).for_each(|seed| assert_eq!(key(shifted_seed(seed, 900), 7), key(seed, 907)));
    }

    fn assert_frequencies(sampling: Sampling, weights: [f32; 5]) {
        const DRAWS: usize = 40_000;
        let mut counts = [0; 5];
        for position in 0..DRAWS {
            let draw = Draw { row: 0, slot: 0, position, sampling, steering: &Default::default() };
            counts[draw.sample(&PROBABILITIES.map(f32::ln)).unwrap().token as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f32>();
            let deviation = (expected * (1.0 - expected) / DRAWS as f32).sqrt();
            assert!(
                (count as f32 / DRAWS as f32 - expected).abs() <= 4.0 * deviation,
                "{sampling:?}: {counts:?}"
            );
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling { temperature: 1.0, seed: 7, ..Sampling::GREEDY };
        assert_frequencies(Sampling::GREEDY, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_frequencies(plain, PROBABILITIES);
        assert_frequencies(Sampling { temperature: 0.5, ..plain }, PROBABILITIES.map(|p| p * p));
        assert_frequencies(Sampling { top_k: 2, ..plain }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_frequencies(Sampling { top_k: 99, ..plain }, PROBABILITIES);
        assert_frequencies(Sampling { top_p: 0.8, ..plain }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_frequencies(Sampling { top_p: 0.0, ..plain }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_frequencies(Sampling { top_k: 3, top_p: 0.8, ..plain }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_frequencies(Sampling { min_p: 0.2, ..plain }, [0.0, 0.4, 0.1, 0.3, 0.15]);
    }

    #[test]
    fn logprobs_ignore_temperature_and_filters() {
        let sampling = Sampling { temperature: 3.0, top_k: 1, logprobs: Some(2), ..Sampling::GREEDY };
        let logits = PROBABILITIES.map(|p| p.ln() + 9.0);
        let logprobs = Draw { row: 0, slot: 0, position: 0, sampling, steering: &Default::default() }
            .sample(&logits)
            .unwrap()
            .logprobs
            .unwrap();
        assert_eq!(logprobs.top.iter().map(|top| top.0).collect::<Vec<_>>(), [1, 3]);
        assert!((logprobs.chosen.exp() - 0.4).abs() < 1e-5 && (logprobs.top[1].1.exp() - 0.3).abs() < 1e-5);
    }
}
