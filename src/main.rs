//! The command line: parse, wire up, print.

mod bench;
mod cards;
mod check;
mod cluster;
mod config;
mod devices;
mod plan;
mod run;
mod serve;
mod status;
mod token;
mod worker;

use std::io::{Error, ErrorKind, IsTerminal};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tracing_subscriber::EnvFilter;

/// It keeps large blocks for reuse. With the system's, faulting in each prompt step's rows takes longer than copying them.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs one language model across the GPUs and machines that you own.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Answer once, or chat in the terminal
    Run(run::Args),
    /// Serve the OpenAI, Anthropic and gRPC APIs, and a web page
    Serve(serve::Args),
    /// Lend this machine's devices to a coordinator
    Worker(worker::Args),
    /// Print a new join token
    Token,
    /// Show where a model would go, its memory and its predicted speed, without loading it
    Plan(plan::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Test these devices against plain code; with a model, its recall at depth too
    Check(check::Args),
    /// Show what a server is running, and where
    Status(status::Args),
}

fn run() -> anyhow::Result<()> {
    let command = Command::from_arg_matches(&config::matches(Command::command())?)?;
    let own = if matches!(command, Command::Serve(_) | Command::Worker(_)) { "info" } else { "warn" };
    // Libraries warn of what a user cannot change, such as rare bytes that a model's vocabulary lacks.
    let level = format!("error,tandem={own}");
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_default_env().unwrap_or_else(|_| level.into()))
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
    match command {
        Command::Run(args) => run::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => status::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Token => token::print(),
        Command::Check(args) => check::run(args),
        Command::Bench(args) => bench::run(args),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output has seen enough.
        Err(error)
            if error.downcast_ref().is_some_and(|error: &Error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            error.downcast_ref().map_or(ExitCode::FAILURE, |&failed: &check::Failed| (failed as u8).into())
        }
    }
}

/// Runs `work` on a new runtime, and does not wait for what it leaves behind, such as a stage that is loading.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(work);
    runtime.shutdown_timeout(std::time::Duration::from_secs(2));
    result
}

/// Waits for Ctrl-C or SIGTERM.
async fn interrupted() {
    #[cfg(unix)]
    if let Ok(mut terminate) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()) {
        return tokio::select! {
            _ = terminate.recv() => (),
            _ = tokio::signal::ctrl_c() => (),
        };
    }
    tokio::signal::ctrl_c().await.ok();
}
