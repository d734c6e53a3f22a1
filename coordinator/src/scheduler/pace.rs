//! What steps take, learned from those that have come back. All times are in seconds.

use std::collections::BTreeMap;

use tandem_step::PREFILL_ALIGNMENT;

use super::Shape;

/// No chunk that was sized to the deadline is expected to take less, over all stages.
const SHORT_CHUNK: f64 = 0.02;
/// Prompt rows this close in depth share a measurement.
const DEPTH_BAND: usize = 1024;
/// Where nothing is measured yet, attention at this depth is taken to cost as much as the rest of a row.
const DOUBLING_DEPTH: f64 = 4096.0;
/// Until decode steps of different sizes have run, a row is taken to add this share of a step.
const FIRST_ROW_SHARE: f64 = 0.1;
/// How firmly, in rows squared.
const FIRST_ROW_WEIGHT: f64 = 0.1;
const DECODE_LEARNING_RATE: f64 = 1.0 / 32.0;

/// The time of a decode step, as a line through recent ones.
#[derive(Clone, Copy, Default)]
pub(super) struct DecodeCost {
    steps: u32,
    rows: f64,
    seconds: f64,
    variance: f64,
    covariance: f64,
}

impl DecodeCost {
    pub fn note(&mut self, rows: usize, seconds: f64) {
        // One hiccup of the host says little about the next step.
        let seconds = if self.steps == 0 { seconds } else { seconds.min(2.0 * rows as f64 * self.of(rows)) };
        self.steps = self.steps.saturating_add(1);
        let rate = DECODE_LEARNING_RATE.max(1.0 / f64::from(self.steps));
        let (more_rows, longer) = (rows as f64 - self.rows, seconds - self.seconds);
        self.rows += rate * more_rows;
        self.seconds += rate * longer;
        self.variance = (1.0 - rate) * (self.variance + rate * more_rows * more_rows);
        self.covariance = (1.0 - rate) * (self.covariance + rate * more_rows * longer);
    }

    /// What one more row adds.
    pub fn row(&self) -> f64 {
        let assumed = FIRST_ROW_SHARE * self.seconds / (1.0 + FIRST_ROW_SHARE * (self.rows - 1.0));
        let slope = (self.covariance + FIRST_ROW_WEIGHT * assumed) / (self.variance + FIRST_ROW_WEIGHT);
        slope.min(self.seconds / self.rows).max(0.0)
    }

    pub fn of(&self, rows: usize) -> f64 {
        (self.seconds + self.row() * (rows as f64 - self.rows)).max(1e-6)
    }
}

/// The time that a prompt row takes on the slowest stage, by its depth.
#[derive(Default)]
pub(super) struct PrefillCost(BTreeMap<usize, f64>);

impl PrefillCost {
    pub fn note(&mut self, rows: usize, depth: usize, seconds: f64, shape: &Shape) {
        let (band, row, known) = (depth / DEPTH_BAND, seconds / rows as f64, self.row(depth));
        // The short end of a prompt takes as long as reading the weights and the cache, which says nothing of rows.
        // Counting it would shrink the next chunks, and so make their rows slower still.
        let full = 2 * rows >= shape.rows || known * (rows * shape.stages) as f64 >= SHORT_CHUNK;
        if self.0.is_empty() || rows >= PREFILL_ALIGNMENT && (full || row < known) {
            self.0.entry(band).and_modify(|known| *known = known.midpoint(row)).or_insert(row);
        }
    }

    pub fn row(&self, depth: usize) -> f64 {
        let band = depth / DEPTH_BAND;
        let weight = |band: usize| DOUBLING_DEPTH + (band * DEPTH_BAND) as f64;
        let nearest = self.0.range(..=band).next_back();
        nearest.map_or(0.0, |(&known, row)| row * weight(band) / weight(known))
    }
}
