//! `tandem check`

use crate::process::{ONE_CPU, assert_mentions, assert_refused, output, tandem};
use crate::tiny::Tiny;

#[test]
fn a_sound_device_passes() {
    let report = output(&mut tandem(&["check"], ONE_CPU));
    assert_mentions(&report, &["cpu: ", "kernels agree with plain code", "All checks passed."]);
    assert_refused(&mut tandem(&["check"], "--devices none"), &["nothing to check"]);
    assert_eq!(tandem(&["check"], "--context 512").output().unwrap().status.code(), Some(2));
}

#[test]
fn noise_recalls_nothing_and_is_no_fault_of_the_device() {
    let tiny = Tiny::new();
    let output = tandem(&["check", tiny.path(), "--context", "1000"], ONE_CPU).output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["missed", "0 of 8 numbers were recalled"]);
    assert_eq!(output.status.code(), Some(4));
}
