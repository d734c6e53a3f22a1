//! One suite that holds every backend, at every instruction tier, to [`Reference`].
//!
//! Row counts, widths and lengths are chosen to leave tiles partly filled, and buffers are no larger than
//! the largest batch, so that a write past a tile lands in a guard region.

pub(crate) mod cases;
mod hybrids;
mod rig;

use crate::{Backend, Reference, random};

pub(crate) struct Subject {
    pub open: Box<dyn Fn() -> Box<dyn Backend>>,
    /// The largest error in a row, relative to the row's length, with float weights.
    pub float_tolerance: f32,
    /// The same with quantized weights, for which a backend may round activations to 8 bits.
    pub quantized_tolerance: f32,
}

/// Makes a module of tests from a `Result<Subject, String>`. An error says why they are skipped.
macro_rules! suite {
    ($name:ident, $subject:expr) => {
        mod $name {
            use super::*;
            crate::conformance::suite!(@cases $subject; embeds_every_format projects_every_format
                gates_and_accumulates_every_format multiplies_wide_matrices attends_over_pages attends_at_depth
                samples_like_the_reference runs_a_model_on_its_own_tokens rows_do_not_depend_on_the_batch
                flipped_bits_are_faults values_that_are_not_finite_are_faults recurs_over_slots
                mixes_experts mixes_experts_of_every_format flipped_bits_in_hybrids_are_faults);
        }
    };
    (@cases $subject:expr; $($case:ident)*) => {$(
        #[test]
        fn $case() {
            let subject: std::result::Result<crate::conformance::Subject, String> = $subject;
            match subject {
                Ok(subject) => crate::conformance::cases::$case(&subject),
                Err(reason) => crate::conformance::skip(concat!(module_path!(), "::", stringify!($case)), &reason),
            }
        }
    )*};
}
pub(crate) use suite;

/// Writes past the test harness's capture, which would hide the word from a passing test.
pub(crate) fn skip(test: &str, reason: &str) {
    use std::io::Write;
    writeln!(std::io::stderr(), "{test} skipped: {reason}").unwrap();
}

fn reference() -> Subject {
    Subject { open: Box::new(|| Box::<Reference>::default()), float_tolerance: 0.0, quantized_tolerance: 0.0 }
}

#[test]
fn the_reference_reports_faults() {
    cases::flipped_bits_are_faults(&reference());
    cases::flipped_bits_in_hybrids_are_faults(&reference());
    cases::values_that_are_not_finite_are_faults(&reference());
}
