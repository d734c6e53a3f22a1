//! Rotary position embedding. Every kind of scaling is folded into a table of frequencies here.

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::ensure;

/// With `n` frequencies, element `i` of a head turns with element `i + n`, by `position * frequencies[i]`.
/// Elements from `2n` on stay as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// Multiplies every sine and cosine.
    pub magnitude: f32,
}

pub(crate) struct Yarn {
    pub factor: f32,
    pub original_context: f32,
    pub beta_fast: f32,
    pub beta_slow: f32,
    pub magnitude: Option<f32>,
}

impl Yarn {
    pub const BETA_FAST: f32 = 32.0;
    pub const BETA_SLOW: f32 = 1.0;
}

impl Rope {
    /// Unscaled rope over the first `dimensions` elements of a head.
    pub fn new(base: f32, dimensions: usize) -> Self {
        let frequency = |pair| 1.0 / base.powf((2 * pair) as f32 / dimensions as f32);
        Self { frequencies: (0..dimensions / 2).map(frequency).collect(), magnitude: 1.0 }
    }

    /// The cosine and sine of each pair's angle.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (cos * self.magnitude, sin * self.magnitude)
        })
    }

    pub(crate) fn divided(mut self, divisor: impl Fn(usize) -> f32) -> Self {
        self.frequencies.iter_mut().enumerate().for_each(|(pair, frequency)| *frequency /= divisor(pair));
        self
    }

    /// Slows each pair by `factor`, except for the share of it that `kept` gives from its index and frequency.
    fn blended(mut self, factor: f32, kept: impl Fn(usize, f32) -> f32) -> Self {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let kept = kept(pair, *frequency).clamp(0.0, 1.0);
            *frequency = *frequency / factor * (1.0 - kept) + *frequency * kept;
        }
        self
    }

    pub(crate) fn llama3(self, factor: f32, low: f32, high: f32, original_context: f32) -> Self {
        self.blended(factor, |_, frequency| (original_context * frequency / TAU - low) / (high - low))
    }

    pub(crate) fn yarn(mut self, base: f32, yarn: &Yarn) -> Self {
        let pairs = self.frequencies.len() as f32;
        let pair_with = |turns: f32| pairs * (yarn.original_context / (turns * TAU)).ln() / base.ln();
        let low = pair_with(yarn.beta_fast).floor().max(0.0);
        let high = pair_with(yarn.beta_slow).ceil().min(2.0 * pairs - 1.0);
        self.magnitude = yarn.magnitude.unwrap_or(1.0 + 0.1 * yarn.factor.max(1.0).ln());
        self.blended(yarn.factor, |pair, _| 1.0 - (pair as f32 - low) / (high - low).max(0.001))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let usable = |value: &f32| value.is_finite() && *value > 0.0;
        ensure(self.frequencies.iter().all(usable) && usable(&self.magnitude), || {
            "the rope base or scaling gives frequencies that are not positive numbers".into()
        })
    }
}
