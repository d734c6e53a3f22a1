//! Which experts each row of a [`Mixture`] goes to, and the sum of what comes back. A task is one row.
//!
//! A set's choices are sorted by expert, which gives each its place among the rows that the set's matrices
//! multiply. A row then adds its results in the order of its choices, whatever their places were.

use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::{LANES, Simd, enter};
use crate::{ExpertSet, Mixture, Result};

const MOST_USED: usize = 16;

/// What the mixtures of a program share.
pub struct Routing {
    /// By row, then choice.
    experts: Region<u32>,
    /// Likewise.
    weights: Region<f32>,
    /// By set, then row, then choice. Each set's count from zero.
    places: Region<u32>,
    /// For each expert of the set that was sorted last, where its places end.
    ends: Region<u32>,
}

/// Fills `best` with the indices of the largest logits: largest first, and the lower first among equals.
fn select(logits: &[f32], best: &mut [u32]) {
    // The order of the keys is the total order of the logits.
    let key = |logit: f32| {
        let bits = logit.to_bits().cast_signed();
        i64::from(bits ^ (bits >> 31 & i32::MAX))
    };
    let keys = &mut [i64::MIN; MOST_USED][..best.len()];
    for (expert, &logit) in logits.iter().enumerate() {
        let (key, mut rank) = (key(logit), keys.len() - 1);
        if key > keys[rank] {
            while rank > 0 && key > keys[rank - 1] {
                (keys[rank], best[rank]) = (keys[rank - 1], best[rank - 1]);
                rank -= 1;
            }
            (keys[rank], best[rank]) = (key, expert as u32);
        }
    }
}

impl Routing {
    pub fn new(arena: &mut Arena, rows: usize, choices: usize, experts: usize) -> Result<Self> {
        Ok(Self {
            experts: arena.touched(&[rows, choices])?,
            weights: arena.touched(&[rows, choices])?,
            places: arena.touched(&[rows, choices])?,
            ends: arena.touched(&[experts])?,
        })
    }

    /// `logits` has `width` of them for each row.
    pub fn choose(&mut self, pool: &mut Pool, mixture: &Mixture, logits: &[f32], width: usize) {
        let (choices, count, used) = (mixture.choices(), mixture.count, mixture.used);
        pool.run(logits.len() / width, &|rows, _| {
            for row in rows {
                let logits = &logits[row * width..][..width];
                // SAFETY: the row is this task's.
                let (experts, weights) = unsafe {
                    (self.experts.part(row * choices, choices), self.weights.part(row * choices, choices))
                };
                select(&logits[..count], &mut experts[..used]);
                for (weight, &expert) in weights.iter_mut().zip(&experts[..used]) {
                    *weight = (logits[expert as usize] - logits[experts[0] as usize]).exp();
                }
                let total: f32 = weights[..used].iter().sum();
                weights[..used].iter_mut().for_each(|weight| *weight /= total);
                if let Some(logit) = logits.get(mixture.shared_logit()) {
                    (experts[used], weights[used]) = (count as u32, 1.0 / (1.0 + (-logit).exp()));
                }
            }
        });
    }

    /// Returns each row's places, and where each expert's places end.
    pub fn sort(&mut self, mixture: &Mixture, set: &ExpertSet, rows: usize) -> (&[u32], &[u32]) {
        let chosen = (self.experts.chunks(mixture.choices()).take(rows))
            .flat_map(|experts| &experts[set.choices.clone()])
            .map(|&expert| expert as usize - set.experts.start);
        let ends = &mut self.ends[..set.experts.len()];
        ends.fill(0);
        chosen.clone().for_each(|expert| ends[expert] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let places = &mut self.places[rows * set.choices.start..rows * set.choices.end];
        for (place, expert) in places.iter_mut().zip(chosen) {
            *place = ends[expert];
            ends[expert] += 1;
        }
        (places, ends)
    }

    /// A row's places in a set, once that is sorted.
    pub fn places(&self, set: &ExpertSet, rows: usize, row: usize) -> &[u32] {
        &self.places[rows * set.choices.start + row * set.choices.len()..][..set.choices.len()]
    }

    /// Adds each row's weighted results, which are by set and then place, to its `width` values.
    pub fn combine<S: Simd>(
        &self,
        simd: S,
        pool: &mut Pool,
        mixture: &Mixture,
        results: &[f32],
        [rows, width]: [usize; 2],
        residual: &mut Region<f32>,
    ) {
        pool.run(rows, &|tasks, _| {
            enter!(simd, {
                for row in tasks {
                    // SAFETY: the row is this task's.
                    let sums = unsafe { residual.part(row * width, width) }.as_chunks_mut::<LANES>().0;
                    for set @ ExpertSet { choices, .. } in &mixture.sets {
                        let first = rows * choices.start;
                        let weights = &self.weights[row * mixture.choices()..][choices.clone()];
                        for (&weight, &place) in weights.iter().zip(self.places(set, rows, row)) {
                            let result = results[(first + place as usize) * width..].as_chunks().0;
                            for (sum, result) in sums.iter_mut().zip(result) {
                                let weighted =
                                    simd.fma(simd.splat(weight), simd.floats(result), simd.floats(sum));
                                *sum = simd.float_lanes(weighted);
                            }
                        }
                    }
                }
            })
        });
    }
}
