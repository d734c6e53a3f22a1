//! Whole clusters of real `tandem` processes, on loopback.

mod failover;
mod process;
mod refusals;
mod scheduling;
mod server;
mod serving;
mod soak;
mod split;
mod tiny;
mod transformers;

/// Writes past the test harness's capture, which would hide the word from a passing test.
fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    let (test, mut stderr) = (std::thread::current(), std::io::stderr());
    writeln!(stderr, "{} skipped: {reason}", test.name().unwrap_or("a test")).unwrap();
}
