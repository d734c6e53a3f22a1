//! Audits of the operations that multiply by matrices.
//!
//! A kernel's error in one output is a sum of many roundings, each bounded and about independent of the others.
//! Its variance follows from the row's own weights and inputs, so outliers widen the tolerance only where they
//! widen the error. Such a sum passes `k` standard deviations with a probability below `2 exp(-k² / 2)`.

use std::cmp::Reverse;

use rayon::prelude::*;
use tandem_step::Fault;

use super::judge::{Finding, HALF_ROUNDING, HALF_SMALLEST, Judge, Judgement, Wanted};
use crate::reference::plain::{dot, normed, peak, route, silu};
use crate::{Matrix, Mixture, Norm, Vector};

/// The tolerance, for a chance of 3e-14.
const DEVIATIONS: f32 = 8.0;
/// Values that share a scale.
const GROUP: usize = 32;
/// Of an excerpt's outputs, a sampled audit takes the last, and this many each of the largest and of the others.
const FEW: usize = 3;
/// The weights that are worth handing to another thread.
const TASK: usize = 1 << 18;

pub struct Input {
    values: Vec<f32>,
    /// For each group, the variance that f16 arithmetic adds for weights whose peak is one, and the variance of
    /// each value if it is rounded to eight bits.
    variances: Vec<[f32; 2]>,
}

impl Input {
    fn new(values: Vec<f32>, bytes: bool) -> Self {
        let peaks: Vec<f32> = values.chunks(GROUP).map(peak).collect();
        let large = 2.0 * (dot(&peaks, &peaks) / peaks.len() as f32).sqrt();
        let variances = values.chunks(GROUP).zip(peaks).map(|(group, peak)| {
            let step = if bytes { peak.min(large) / 127.0 } else { 0.0 };
            // A group's scale and offset are rounded once for all of its weights, so that error goes by the inputs' sum.
            let shared = group.iter().sum::<f32>().powi(2);
            let squares = dot(group, group) + shared + GROUP as f32 * HALF_SMALLEST.powi(2);
            [squares * HALF_ROUNDING.powi(2), step * step / 12.0]
        });
        Self { variances: variances.collect(), values }
    }

    fn times(&self, weights: &[f32], quantized: bool) -> Wanted {
        let variance = |(group, [half, byte]): (&[f32], &[f32; 2])| {
            // A weight may be the difference of two terms as large as its group's peak, with a scale that is tiny.
            let size = peak(group).max(32.0 * HALF_SMALLEST);
            size * size * half + if quantized && *byte > 0.0 { dot(group, group) * byte } else { 0.0 }
        };
        let variance: f32 = weights.chunks(GROUP).zip(&self.variances).map(variance).sum();
        Wanted { value: dot(weights, &self.values), tolerance: DEVIATIONS * variance.sqrt() }
    }
}

impl Judge<'_> {
    pub fn normed(&self, norm: Norm, row: &[f32]) -> Result<Input, Fault> {
        // A row whose squares overflow has no right result.
        let epsilon = if dot(row, row).is_finite() { norm.epsilon } else { f32::NAN };
        Ok(Input::new(normed(row, self.kept.vector(norm.weight)?, epsilon), self.case.bytes))
    }

    /// Outputs of the matrix's `part`th tensor, each with its row. The largest of what was `found` for each row stand
    /// furthest above rounding. Tensors of one shape give the same rows for the same `found`.
    fn outputs(
        &self,
        input: &Input,
        (matrix, part): (Matrix, usize),
        found: impl Fn(usize) -> f32,
    ) -> Result<Vec<(usize, Wanted)>, Fault> {
        let matrix = self.kept.matrix(matrix);
        let excerpt = &matrix.excerpts[part];
        let mut picked: Vec<usize> = (0..excerpt.rows.len()).rev().collect();
        if let Some(few) = self.case.few.filter(|_| picked.len() > 1 + 2 * FEW) {
            picked[1..].sort_by_key(|&index| Reverse(found(excerpt.rows[index] as usize).abs().to_bits()));
            let others = &mut picked[1 + FEW..];
            others.rotate_left(few % others.len());
            picked.truncate(1 + 2 * FEW);
        }
        let output = |index: usize| {
            let wanted = input.times(&matrix.weights(excerpt, index)?, excerpt.is_quantized());
            Ok((excerpt.rows[index] as usize, wanted))
        };
        picked.into_par_iter().with_min_len(TASK / input.values.len()).map(output).collect()
    }

    pub fn project(&self, input: &Input, matrix: Matrix, bias: Option<Vector>, found: &[f32]) -> Judgement {
        let bias = bias.map(|bias| self.kept.vector(bias)).transpose()?;
        let (mut pairs, mut first) = (Vec::new(), 0);
        for (part, excerpt) in self.kept.matrix(matrix).excerpts.iter().enumerate() {
            let ends = |row: usize| [bias.map_or(0.0, |bias| bias[first + row]), found[first + row]];
            let outputs = self.outputs(input, (matrix, part), |row| ends(row)[1] - ends(row)[0])?;
            pairs.extend(outputs.into_iter().map(|(row, wanted)| added(ends(row), wanted)));
            first += excerpt.outputs;
        }
        Ok(Finding::of(pairs))
    }

    /// `pair` counts the matrix's gates. A kernel may keep its results as f16 once they are multiplied by `weight`.
    pub fn gate(&self, input: &Input, matrix: Matrix, pair: usize, weight: f32, found: &[f32]) -> Judgement {
        let [gates, ups] =
            [0, 1].map(|part| self.outputs(input, (matrix, 2 * pair + part), |row| found[row]));
        Ok(Finding::of(gates?.into_iter().zip(ups?).map(|((row, gate), (_, up))| {
            let open = silu(gate.value);
            let swing =
                peak(&[-gate.tolerance, gate.tolerance].map(|change| silu(gate.value + change) - open));
            let swing = Wanted { value: open, tolerance: swing }.halved().tolerance;
            let tolerance = (swing * (up.value.abs() + up.tolerance)).hypot(open * up.tolerance);
            let wanted = Wanted { value: open * up.value, tolerance };
            (found[row], wanted.times(weight).halved().times(weight.recip()))
        })))
    }

    /// Each term is an input, a matrix and its part, and what their product is multiplied by.
    pub fn accumulate(
        &self,
        terms: &[(&[f32], Matrix, usize, f32)],
        [before, after]: &[Vec<f32>; 2],
    ) -> Judgement {
        let mut sums: Vec<(usize, Wanted)> = Vec::new();
        for &(input, matrix, part, weight) in terms {
            let input = Input::new(input.to_vec(), self.case.bytes);
            let outputs = self.outputs(&input, (matrix, part), |row| after[row] - before[row])?;
            sums.resize(outputs.len(), (0, Wanted { value: 0.0, tolerance: 0.0 }));
            for (sum, (row, wanted)) in sums.iter_mut().zip(outputs) {
                let Wanted { value, tolerance } = wanted.times(weight);
                *sum =
                    (row, Wanted { value: sum.1.value + value, tolerance: sum.1.tolerance.hypot(tolerance) });
            }
        }
        Ok(Finding::of(sums.into_iter().map(|(row, wanted)| added([before[row], after[row]], wanted))))
    }

    /// Each step starts from what the kernel made in the one before, so a near tie in the router is no error.
    pub fn mixture(
        &self,
        mixture: &Mixture,
        residual: &[Vec<f32>; 2],
        logits: &[f32],
        hidden: &[Vec<f32>],
    ) -> Judgement {
        let input = self.normed(mixture.norm, &residual[0])?;
        let routed = self.project(&input, mixture.router, None, logits)?;
        if !peak(logits).is_finite() {
            return Ok(routed);
        }
        let (mut gated, mut terms) = (Vec::new(), Vec::new());
        for ((expert, weight), hidden) in route(mixture, logits).into_iter().zip(hidden) {
            let set =
                mixture.sets.iter().find(|set| set.experts.contains(&expert)).expect("the sets hold all");
            gated.push(self.gate(&input, set.gate_up, expert - set.experts.start, weight, hidden)?);
            terms.push((hidden.as_slice(), set.down, expert - set.experts.start, weight));
        }
        Ok(routed.and(Finding::of_any(gated)).and(self.accumulate(&terms, residual)?))
    }
}

/// Compares what was added to `before`, which may be far larger and round it a few times.
fn added([before, after]: [f32; 2], wanted: Wanted) -> (f32, Wanted) {
    (after - before, Wanted { tolerance: wanted.tolerance + 8.0 * f32::EPSILON * before.abs(), ..wanted })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_of_one_sign_do_not_make_a_rounded_offset_an_error() {
        let (input, weights) = (Input::new(vec![1.0; 256], false), [1.0, -1.0].repeat(128));
        let rounded: Vec<f32> = weights.iter().map(|weight| weight + HALF_ROUNDING).collect();
        assert!(!Finding::of([(dot(&rounded, &input.values), input.times(&weights, true))]).failed());
    }
}
