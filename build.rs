//! Records the commit that `tandem bench` reports.

use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn main() {
    let commit = git(&["rev-parse", "--short=12", "HEAD"]);
    println!("cargo::rustc-env=TANDEM_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
    let log =
        git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|path| std::fs::exists(path).unwrap_or(false));
    println!("cargo::rerun-if-changed={}", log.as_deref().unwrap_or("build.rs"));
}
