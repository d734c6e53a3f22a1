//! `tandem status`

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use indicatif::{HumanBytes, HumanDuration};
use tandem_coordinator::{Incident, LinkStatus, Load, Quarantine, StageStatus, State, Status};

const SHOWN_INCIDENTS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The server's address
    #[arg(long, default_value = "http://127.0.0.1:8080")]
    url: String,
    /// The server's API key, if it has one
    #[arg(long, env = "TANDEM_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Print what GET /status returns
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    // The address may be a bare HOST:PORT, or the base URL that an OpenAI client is given.
    let scheme = if args.url.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{}/status", args.url.trim_end_matches('/').trim_end_matches("/v1"));
    let mut request = ureq::get(&url)
        .config()
        .proxy(None)
        .tls_config(tandem_hub::tls())
        .timeout_global(Some(Duration::from_secs(10)))
        .build();
    if let Some(key) = &args.api_key {
        request = request.header("Authorization", format!("Bearer {key}"));
    }
    let body = match request.call() {
        Err(ureq::Error::StatusCode(401)) => bail!("the server at {} wants its key in --api-key", args.url),
        response => response
            .with_context(|| format!("cannot get {url}; is `tandem serve` running there?"))?
            .into_body()
            .read_to_string()?,
    };
    let status: Status =
        serde_json::from_str(&body).with_context(|| format!("{url} is not a Tandem server's status"))?;
    let mut out = std::io::stdout();
    if args.json {
        return Ok(writeln!(out, "{body}")?);
    }
    match status.state {
        State::Ready => {
            writeln!(out, "{} is ready, with a context of {} tokens", status.model, status.context)?
        }
        _ => writeln!(out, "{} is not ready: {}", status.model, status.detail)?,
    }
    write!(out, "{}", plan(&status))?;
    for stage in status.stages.iter().filter(|stage| !stage.kernels.is_empty()) {
        writeln!(out, "kernels on {}: {}", stage.worker, stage.kernels.join("; "))?;
    }
    status.reasons.iter().try_for_each(|reason| writeln!(out, "{reason}"))?;
    if !status.spare.is_empty() {
        writeln!(out, "spare: {}", status.spare.join(", "))?;
    }
    Ok(write!(out, "{}", activity(&status, SystemTime::UNIX_EPOCH.elapsed()?.as_secs()))?)
}

/// `now` is in seconds since 1970.
fn activity(status: &Status, now: u64) -> String {
    let Status { load, speed, totals, incidents, .. } = status;
    let Load { running, queued, pages_used, pages, pages_cached, snapshots_cached, snapshots, .. } = load;
    let span = |from: u64, to: u64| HumanDuration(Duration::from_secs(to.saturating_sub(from)));
    let mut lines = Vec::new();
    for Quarantine { worker, cause, until } in &status.quarantined {
        lines.push(format!("quarantined for {} more: {worker}, as {cause}", span(now, *until)));
    }
    for LinkStatus { worker, latency, bandwidth } in &status.links {
        lines.push(format!(
            "link to {worker}: {:.2} ms one way, {:.0} Mbit/s",
            1e3 * latency,
            8e-6 * bandwidth
        ));
    }
    lines.push(format!(
        "requests: {running} running, {queued} queued, {} preempted so far; KV pages: {pages_used} of {pages} in use",
        totals.preemptions
    ));
    lines.push(format!(
        "tokens a second: {:.1} read, {:.1} generated",
        speed.prefill_tok_s, speed.decode_tok_s
    ));
    let states =
        if *snapshots > 0 { format!(", {snapshots_cached} of {snapshots} snapshots") } else { String::new() };
    lines.push(format!(
        "prefix cache: {pages_cached} pages{states}; {} prompt tokens came from it, and {} were read",
        totals.cached_tokens, totals.prompt_tokens
    ));
    if totals.guessing_steps > 0 {
        lines.push(format!(
            "speculation: {} of {} guesses were right; acceptance length {:.1}",
            totals.accepted_tokens,
            totals.guessed_tokens,
            totals.acceptance_length()
        ));
    }
    lines.push(format!("incidents: {}", incidents.last().map_or(0, |last| last.number)));
    for incident @ Incident { number, time, kind, repair, .. } in
        &incidents[incidents.len().saturating_sub(SHOWN_INCIDENTS)..]
    {
        lines.push(format!("  {number}. {kind}, {} ago: {incident}; {repair}", span(*time, now)));
    }
    lines.join("\n") + "\n"
}

/// One line for each stage.
pub fn plan(status: &Status) -> String {
    let line = |stage: &StageStatus| {
        let StageStatus { worker, device, layers, ranks, share, .. } = stage;
        let [weights, kv, planned, held] =
            [stage.weight_bytes, stage.kv_bytes, stage.planned_bytes, stage.allocated_bytes].map(HumanBytes);
        let share = if *ranks > 1 { format!("{:.0}% of ", 100.0 * share) } else { String::new() };
        let held = if held.0 > 0 { format!("; {held} in all, of {planned} planned") } else { String::new() };
        let (first, last) = (layers.start, layers.end - 1);
        format!(
            "{share}layers {first}-{last} on {worker}, {device}: {weights} of weights, {kv} of KV{held}\n"
        )
    };
    status.stages.iter().map(line).collect()
}
