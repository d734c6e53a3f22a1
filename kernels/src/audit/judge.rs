//! Holds a recording to what plain code computes from its inputs.

use tandem_step::{Fault, Phase, Sampled, Sequence};

use super::excerpt::{Kept, first_of_span};
use crate::reference::plain::peak;
use crate::{Matrix, Op, Program, Recording, Tap};

/// The most that rounding to f16 changes a value by, as a share of it.
pub const HALF_ROUNDING: f32 = 1.0 / 2048.0;
/// Below this, f16 values have fixed steps.
pub const HALF_SMALLEST: f32 = 1.0 / 16384.0;

/// A right value, and how far from it rounding may take a kernel.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub value: f32,
    pub tolerance: f32,
}

impl Wanted {
    /// For a value that is then stored as f16, with up to four roundings on the way.
    pub fn halved(self) -> Self {
        Self { tolerance: self.tolerance + 4.0 * HALF_ROUNDING * self.value.abs().max(HALF_SMALLEST), ..self }
    }

    pub fn times(self, factor: f32) -> Self {
        Self { value: self.value * factor, tolerance: self.tolerance * factor.abs() }
    }

    /// For values whose errors go by the largest of them.
    pub fn within(share: f32, values: &[f32]) -> impl Iterator<Item = Self> {
        let tolerance = share * peak(values);
        values.iter().map(move |&value| Self { value, tolerance })
    }
}

/// How some values compare with the right ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Finding {
    /// The largest error as a share of its tolerance. Above one, the audit has failed.
    pub excess: f32,
    /// The length of the errors over that of the right values.
    pub error: f32,
    /// The smallest share by which all values could have been too large and failed.
    pub sight: f32,
}

impl Finding {
    /// Pairs for which plain code overflows too say nothing of a kernel, and are left out.
    pub fn of(pairs: impl IntoIterator<Item = (f32, Wanted)>) -> Self {
        let (mut excess, mut sight, mut errors, mut values) = (0f32, f32::INFINITY, 0.0, 0.0);
        for (found, Wanted { value, tolerance }) in pairs {
            if (value + tolerance).is_finite() {
                let error = if found.is_finite() { (found - value).abs() } else { f32::INFINITY };
                excess = excess.max(error / tolerance.max(f32::MIN_POSITIVE));
                sight = sight.min(tolerance / value.abs());
                (errors, values) = (errors + f64::from(error).powi(2), values + f64::from(value).powi(2));
            }
        }
        Self { excess, error: (errors / values.max(f64::MIN_POSITIVE)).sqrt() as f32, sight }
    }

    pub fn between(found: &[f32], wanted: impl IntoIterator<Item = Wanted>) -> Self {
        Self::of(found.iter().copied().zip(wanted))
    }

    /// For results that are right or wrong, with no degrees.
    pub fn that(right: bool) -> Self {
        if right { Self::default() } else { Self { excess: f32::INFINITY, error: 1.0, sight: 0.0 } }
    }

    pub fn and(self, other: Self) -> Self {
        Self { sight: self.sight.max(other.sight), ..if other.excess > self.excess { other } else { self } }
    }

    /// For results of the same code, which is seen as well as in the best of them.
    pub fn of_any(findings: Vec<Self>) -> Self {
        let sight = findings.iter().fold(f32::INFINITY, |sight, finding| sight.min(finding.sight));
        Self { sight, ..findings.into_iter().fold(Self::default(), Self::and) }
    }

    /// Whether an error of 5% would have failed, even with rounding on its side.
    pub fn is_sharp(self) -> bool {
        self.sight < 0.035
    }

    pub fn failed(self) -> bool {
        self.excess > 1.0
    }
}

/// A tapped row, and what is known of it beside its recording.
pub struct Case<'a> {
    pub tap: Tap,
    pub phase: Phase,
    /// [`crate::Backend::rounds_to_bytes`]
    pub bytes: bool,
    pub sequence: &'a Sequence,
    /// The row's place in the sequence's rows.
    pub offset: usize,
    pub token: Option<u32>,
    /// What was drawn after the row, if this rank drew.
    pub sampled: Option<&'a Sampled>,
    /// If only a few of each excerpt's rows are to be computed, a number that picks them.
    pub few: Option<usize>,
}

impl Case<'_> {
    pub fn position(&self) -> usize {
        self.sequence.start as usize + self.offset
    }
}

/// An error means that the audit's own copy of a weight is damaged.
pub type Judgement = Result<Finding, Fault>;

pub struct Judge<'a> {
    pub program: &'a Program,
    pub kept: &'a Kept,
    pub case: Case<'a>,
}

impl Judge<'_> {
    pub fn judge(&self, recording: &Recording) -> Judgement {
        match (&self.program.ops[self.case.tap.op], recording) {
            (&Op::Embed { table, scale, .. }, Recording::Embed { output }) => {
                self.embed(table, scale, output)
            }
            (&Op::Project { norm, matrix, bias, .. }, Recording::Product { input, output }) => {
                self.project(&self.normed(norm, input)?, matrix, bias, output)
            }
            (&Op::Gate { norm, matrix, .. }, Recording::Product { input, output }) => {
                self.gate(&self.normed(norm, input)?, matrix, 0, 1.0, output)
            }
            (&Op::Sample { norm, matrix, .. }, Recording::Product { input, output }) => {
                let logits = self.project(&self.normed(norm, input)?, matrix, None, output)?;
                Ok(logits.and(self.draw(output)))
            }
            (&Op::Accumulate { matrix, .. }, Recording::Accumulate { input, residual }) => {
                self.accumulate(&[(input, matrix, 0, 1.0)], residual)
            }
            (Op::Mixture(mixture), Recording::Mixture { residual, logits, hidden }) => {
                self.mixture(mixture, residual, logits, hidden)
            }
            (Op::Attend(attend), Recording::Attend { qkv, entry, plain, output }) => {
                self.attend(attend, qkv, entry, plain, output)
            }
            (Op::Recur(recur), Recording::Recur { inputs, state, output }) => {
                self.recur(recur, inputs, state, output)
            }
            _ => Ok(Finding::that(false)),
        }
    }

    fn embed(&self, table: Matrix, scale: f32, output: &[f32]) -> Judgement {
        let matrix = self.kept.matrix(table);
        let Some((spans, token)) = matrix.table.as_ref().zip(self.case.token) else {
            return Ok(Finding::of([]));
        };
        let span = matrix.weights(spans, token as usize)?;
        let found = &output[first_of_span(token as usize, span.len(), output.len())..];
        let wanted = Wanted::within(8.0 * HALF_ROUNDING, &span).map(|wanted| wanted.halved().times(scale));
        Ok(Finding::between(found, wanted))
    }
}
