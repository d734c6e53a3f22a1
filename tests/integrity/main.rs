//! Faults are injected into workers, and must be caught, blamed and repaired. Each case runs on every kind of device.

mod audits;
mod clean;
mod cluster;
mod flips;
mod models;
mod reports;
mod saboteur;

use std::io::Write;

use tandem_kernels::Device;

macro_rules! cases {
    ($($name:ident: $case:expr;)*) => {
        on!(cpu, Device::Cpu { threads: 1 }; $($name: $case;)*);
        on!(cuda, Device::Cuda(0); $($name: $case;)*);
        on!(wgpu, Device::Wgpu(0); $(#[ignore = "it takes minutes on a software adapter"] $name: $case;)*);
    };
}

macro_rules! on {
    ($module:ident, $device:expr; $($cases:tt)*) => {
        mod $module {
            use super::*;
            on!(@tests $module, $device; $($cases)*
                #[ignore = "it takes minutes"]
                long_clean_run: clean::a_hundred_thousand_clean_tokens_raise_no_alarm;
            );
        }
    };
    (@tests $module:ident, $device:expr; $($(#[$attribute:meta])* $name:ident: $case:expr;)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            let _turn = $device.take_turn();
            match $device.open().map(drop) {
                Ok(()) => $case($device),
                Err(reason) => note(format!("{}::{} skipped: {reason}", stringify!($module), stringify!($name))),
            }
        }
    )*};
}

cases! {
    stray_writes: reports::stray_writes_change_none_of_300_answers;
    wrong_at_depth: reports::delta_net_that_fails_at_depth_is_replaced;
    dropped_scales: reports::prefill_that_drops_fp8_scales_is_replaced;
    listed_kernels: reports::status_lists_the_kernels_that_ran;
    stubborn_kernels: audits::a_replacement_that_never_runs_is_not_listed;
    condemned_answers: reports::a_condemned_kernel_ends_the_answers_that_it_made;
    ranks: reports::the_rank_at_fault_is_blamed;
    full_verification: reports::full_verification_releases_no_wrong_token;
    not_finite: reports::values_that_are_not_finite_name_their_layer;
    flips_to_250: flips::release_no_wrong_token::<0, 250>;
    flips_to_500: flips::release_no_wrong_token::<250, 500>;
    flips_to_750: flips::release_no_wrong_token::<500, 750>;
    flips_to_1000: flips::release_no_wrong_token::<750, 1000>;
    five_percent: audits::every_kernel_that_is_wrong_by_5_percent_is_caught_in_64_steps;
    wrong_draw: audits::a_wrong_draw_is_caught;
    changing_weights: audits::weights_that_change_as_they_load_are_refused;
    clean_answers: clean::clean_answers_raise_no_alarm;
}

/// Writes past the test harness's capture, which would hide the line from a passing test.
fn note(line: String) {
    std::io::stderr().write_all((line + "\n").as_bytes()).unwrap();
}
