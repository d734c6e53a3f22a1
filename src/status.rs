//! `tandem status`

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;
use tandem_coordinator::{Load, StageStatus, State, Status};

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
    let mut request =
        ureq::get(&url).config().proxy(None).timeout_global(Some(Duration::from_secs(10))).build();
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
    if !status.spare.is_empty() {
        writeln!(out, "spare: {}", status.spare.join(", "))?;
    }
    let Load { running, queued, pages_used, pages, .. } = status.load;
    Ok(writeln!(
        out,
        "requests: {running} running, {queued} queued; KV pages: {pages_used} of {pages} in use"
    )?)
}

/// One line for each stage.
pub fn plan(status: &Status) -> String {
    let line = |StageStatus { worker, device, layers, weight_bytes, kv_bytes, .. }: &StageStatus| {
        let (weights, kv) = (HumanBytes(*weight_bytes), HumanBytes(*kv_bytes));
        format!(
            "layers {}-{} on {worker}, {device}: {weights} of weights, {kv} of KV\n",
            layers.start,
            layers.end - 1
        )
    };
    status.stages.iter().map(line).collect()
}
