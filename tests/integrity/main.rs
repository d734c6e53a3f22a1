//! Faults are injected into workers, and must be caught, blamed and repaired. Each case runs on every kind of device.

mod audits;
mod clean;
mod cluster;
mod flips;
mod models;
mod reports;
mod saboteur;

use std::io::Write;

use tandem_kernels::{Cuda, Device};

macro_rules! cases {
    ($($(#[$attribute:meta])* $file:ident::$case:ident,)*) => {
        mod cpu {$(
            #[test]
            $(#[$attribute])*
            fn $case() {
                crate::$file::$case(crate::Device::Cpu { threads: 1 });
            }
        )*}

        mod cuda {$(
            #[test]
            $(#[$attribute])*
            fn $case() {
                crate::on_cuda(stringify!($case), crate::$file::$case);
            }
        )*}
    };
}

cases! {
    reports::stray_writes_change_none_of_300_answers,
    reports::delta_net_that_fails_at_depth_is_replaced,
    reports::prefill_that_drops_fp8_scales_is_replaced,
    reports::status_lists_the_kernels_that_ran,
    reports::a_condemned_kernel_ends_the_answers_that_it_made,
    reports::full_verification_releases_no_wrong_token,
    reports::values_that_are_not_finite_name_their_layer,
    flips::a_thousand_flipped_bits_release_no_wrong_token,
    audits::every_kernel_that_is_wrong_by_5_percent_is_caught_in_64_steps,
    audits::a_replacement_that_never_runs_is_not_listed,
    audits::a_wrong_draw_is_caught,
    audits::weights_that_change_as_they_load_are_refused,
    clean::clean_answers_raise_no_alarm,
    #[ignore = "it takes minutes"]
    clean::a_hundred_thousand_clean_tokens_raise_no_alarm,
}

fn on_cuda(name: &str, case: fn(Device)) {
    match Cuda::new(0).map(drop) {
        Ok(()) => case(Device::Cuda(0)),
        Err(reason) => note(format!("cuda::{name} skipped: {reason}")),
    }
}

/// Writes past the test harness's capture, which would hide the line from a passing test.
fn note(line: String) {
    std::io::stderr().write_all((line + "\n").as_bytes()).unwrap();
}
