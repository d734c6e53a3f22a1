//! The conformance suite at every tier, and what is particular to this backend.

use super::Cpu;
use super::simd::Tier;
use crate::conformance::{Subject, cases, suite};

fn subject(tier: &str, threads: usize) -> Result<Subject, String> {
    let found =
        Tier::available().find(|found| found.name() == tier).ok_or(format!("this CPU lacks {tier}"))?;
    let open = Box::new(move || Box::new(Cpu::with_tier(found, threads).unwrap()) as _);
    // Float arithmetic is all f32, but a key may round to the f16 beside the one that the reference takes.
    Ok(Subject { open, float_tolerance: 5e-4, quantized_tolerance: 1.5e-2, depth: 2048, pages: 50 })
}

#[cfg(target_arch = "x86_64")]
suite!(avx512, subject("avx512-vnni", 3));
#[cfg(target_arch = "x86_64")]
suite!(avx2, subject("avx2", 2));
#[cfg(target_arch = "aarch64")]
suite!(neon_dot, subject("neon-dot", 2));
#[cfg(target_arch = "aarch64")]
suite!(neon, subject("neon", 1));
#[cfg(not(target_arch = "aarch64"))]
suite!(portable, subject("portable", 1));

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    for tier in Tier::available() {
        cases::give_the_same_bits(&[1, 2, 5, 19].map(|threads| subject(tier.name(), threads).unwrap()));
    }
}
