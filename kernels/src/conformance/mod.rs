//! One suite that holds every backend, at every instruction tier, to [`Reference`].
//!
//! Row counts, widths and lengths are chosen to leave tiles partly filled, and buffers are no larger than
//! the largest batch, so that a write past a tile lands in a guard region.

mod attention;
mod audits;
pub(crate) mod cases;
mod faults;
mod hybrids;
mod models;
pub(crate) mod ranks;
mod rig;
mod steps;

use crate::{Backend, Reference, random};

pub(crate) struct Subject {
    pub open: Box<dyn Fn() -> Box<dyn Backend>>,
    /// The largest error in a row, relative to the row's length, with float weights.
    pub float_tolerance: f32,
    /// The same with quantized weights, for which a backend may round activations to 8 bits.
    pub quantized_tolerance: f32,
    /// The context in which planted keys must be found, a multiple of 64.
    pub depth: usize,
    /// The pool that its pages are scattered over. A page there has 8,192 elements of keys.
    pub pages: usize,
}

impl Subject {
    /// For ten roundings in a row, where one operation has one or two.
    fn model_tolerance(&self) -> f32 {
        3.0 * self.quantized_tolerance
    }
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
                mixes_experts mixes_experts_of_every_format flipped_bits_in_hybrids_are_faults
                copies_states guesses_change_no_bit draws_for_several_rows steers_draws shares_pages
                sums_over_ranks attends_over_q8_pages finds_planted_keys_at_depth finds_planted_q8_keys_at_depth
                no_flipped_bit_changes_a_clean_result unchecked_programs_have_no_checksum_faults
                records_like_the_reference plain_code_reads_every_format plain_code_keeps_the_promises
                plain_code_mends_a_wrong_kernel memory_is_settled_at_the_start);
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

/// Whether to run the checks that take many minutes without a GPU.
pub(crate) fn is_thorough() -> bool {
    std::env::var_os("THOROUGH").is_some()
}

fn reference() -> Subject {
    let open = Box::new(|| Box::<Reference>::default() as _);
    Subject { open, float_tolerance: 1e-5, quantized_tolerance: 1e-5, depth: 256, pages: 4 }
}

/// The cases that do more than compare with the reference.
mod of_the_reference {
    suite!(@cases Ok(super::reference()); flipped_bits_are_faults flipped_bits_in_hybrids_are_faults
        values_that_are_not_finite_are_faults unchecked_programs_have_no_checksum_faults copies_states
        guesses_change_no_bit draws_for_several_rows steers_draws shares_pages finds_planted_q8_keys_at_depth
        plain_code_mends_a_wrong_kernel);
}
