//! `tandem bench`: requests of random tokens, through the same scheduler and links as any other.

mod trials;

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde_json::json;
use tandem_step::{PAGE_TOKENS, PREFILL_ALIGNMENT};

use self::trials::{Crowded, TURN_TOKENS, Trials};

const MAX_STREAMS: i64 = 64;
/// The first use of each kernel at each depth is audited, so a prompt of up to this length is read untimed.
const WARM_UP_TOKENS: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: crate::cluster::Args,
    /// Prompt tokens for each stream in the prefill test; 0 skips it
    #[arg(long, default_value_t = 512, value_name = "N")]
    prompt: u32,
    /// Tokens that each stream generates in the decode test; 0 skips it
    #[arg(long, default_value_t = 128, value_name = "N")]
    generate: u32,
    /// Tokens already in each stream's context when the decode test starts
    #[arg(long, default_value_t = 0, value_name = "N")]
    depth: u32,
    /// Requests at one time
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_STREAMS))]
    streams: u32,
    /// Instead, read one prompt while N streams decode; time the gaps between their tokens, and the next turn
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..MAX_STREAMS),
          conflicts_with_all = ["generate", "depth", "streams"])]
    beside: Option<u32>,
    /// Runs of each test, of which the median is reported
    #[arg(long, default_value = "3", value_name = "N")]
    repeat: NonZeroUsize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct Runs {
    prefill: Vec<f64>,
    decode: Vec<f64>,
    gaps: Vec<f64>,
    next_turn: Vec<f64>,
}

fn quantile(values: &[f64], share: f64) -> Option<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    let place = share * values.len().checked_sub(1)? as f64;
    Some(values[place.floor() as usize].midpoint(values[place.ceil() as usize]))
}

impl Args {
    fn sizes(&self) -> [usize; 4] {
        let generate = if self.beside.is_some() { 0 } else { self.generate };
        [self.prompt, generate, self.depth, self.streams].map(|count| count as usize)
    }

    /// Asks for a cluster that holds the benchmark, and no more.
    fn reserve(&mut self, model_context: usize) -> Result<()> {
        let [prompt, generate, depth, streams] = self.sizes();
        // Streams that have read their prompts go on decoding while the others read theirs, once for each chunk.
        let early = (streams - 1) * depth.div_ceil(PAGE_TOKENS);
        let beside = self.beside.map_or(0, |others| others as usize);
        let needed = (prompt + 1 + TURN_TOKENS * usize::from(beside > 0)).max(depth + early + generate + 2);
        let context =
            *self.cluster.context.get_or_insert(NonZeroUsize::new(needed).expect("there are tokens"));
        let most = model_context.min(context.get());
        ensure!(needed <= most, "this benchmark needs a context of {needed} tokens, and there are {most}");
        let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS) + 1;
        self.cluster.extra_pages =
            (streams - 1) * pages(most) + beside * pages(most / PREFILL_ALIGNMENT + PAGE_TOKENS);
        self.cluster.slots = Some(streams + beside);
        Ok(())
    }

    async fn measure(&self, mut trials: Trials) -> Result<Runs> {
        let ([prompt, generate, depth, streams], repeat) = (self.sizes(), self.repeat.get());
        let mut runs = Runs::default();
        if prompt > 0 {
            let warm_up = trials.prompts(1, prompt.min(WARM_UP_TOKENS));
            trials.read(&warm_up).await?;
            for _ in 0..repeat {
                runs.prefill.push(match self.beside {
                    None => trials.prefill(prompt).await?,
                    Some(others) => {
                        let Crowded { prefill_tok_s, gaps, next_turn } =
                            trials.crowded(prompt, others as usize).await?;
                        runs.gaps.extend(gaps);
                        runs.next_turn.push(next_turn);
                        prefill_tok_s
                    }
                });
            }
        }
        if generate > 0 {
            let prompts = trials.prompts(streams, depth.max(1));
            trials.read(&prompts).await?;
            for _ in 0..repeat {
                runs.decode.push(trials.decode(&prompts, generate).await?);
            }
        }
        Ok(runs)
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let [prompt, generate, depth, streams] = args.sizes();
    ensure!(prompt + generate > 0, "with --prompt 0 and nothing to generate, there is nothing to measure");
    ensure!(generate > 0 || depth == 0, "--depth has no effect with --generate 0");
    args.cluster.speculate.get_or_insert("off".into());
    let model = args.cluster.open()?;
    args.reserve(model.spec().context)?;

    let (runs, status) = crate::block_on(args.cluster.with(&model, async |coordinator| {
        crate::cluster::ready(&coordinator).await;
        let (vocab, rng) = (model.spec().vocab as u32, fastrand::Rng::with_seed(0));
        let runs = args.measure(Trials { coordinator: coordinator.clone(), vocab, streams, rng }).await?;
        Ok((runs, coordinator.status()))
    }))?;
    let [prefill, decode, next_turn] =
        [&runs.prefill, &runs.decode, &runs.next_turn].map(|runs| quantile(runs, 0.5));
    let gaps = [0.5, 0.99, 1.0].map(|share| quantile(&runs.gaps, share));
    let acceptance = (status.totals.guessing_steps > 0).then(|| status.totals.acceptance_length());
    let crate::cluster::Args { devices, kv, speculate, verify, .. } = &args.cluster;

    let mut out = std::io::stdout();
    if args.json {
        let report = json!({
            "prefill_tok_s": prefill,
            "decode_tok_s": decode,
            "prefill_runs": runs.prefill,
            "decode_runs": runs.decode,
            "gap_s": args.beside.map(|_| json!({"median": gaps[0], "p99": gaps[1], "max": gaps[2]})),
            "next_turn_s": next_turn,
            "acceptance_length": acceptance,
            "incidents": status.incidents,
            "hardware": status.stages.iter().map(|stage| &stage.device).collect::<Vec<_>>(),
            "plan": status.stages,
            "model": status.model,
            "model_hash": model.hash(),
            "settings": {
                "prompt": prompt, "generate": generate, "depth": depth, "streams": streams, "beside": args.beside,
                "context": status.context, "devices": devices.devices, "kv": kv, "speculate": speculate, "verify": verify,
            },
            "commit": env!("TANDEM_COMMIT"),
        });
        return Ok(writeln!(out, "{report}")?);
    }
    write!(out, "{}", crate::status::plan(&status))?;
    writeln!(out, "--kv {kv} --verify {verify} --speculate {}", speculate.as_deref().unwrap_or_default())?;
    if let Some(speed) = prefill {
        writeln!(out, "prefill {speed:10.1} tokens/s  ({streams} x {prompt} tokens)")?;
    }
    if let Some(speed) = decode {
        writeln!(out, "decode  {speed:10.1} tokens/s  ({streams} x {generate} tokens at depth {depth})")?;
    }
    if let (Some(others), Some(next_turn)) = (args.beside, next_turn) {
        let [median, p99, most] = gaps.map(|gap| 1e3 * gap.unwrap_or_default());
        writeln!(
            out,
            "gaps    {p99:10.1} ms        (99th percentile of {others} streams; median {median:.1}, longest {most:.1})"
        )?;
        writeln!(
            out,
            "turn    {:10.1} ms        (to the first token, after {TURN_TOKENS} more)",
            1e3 * next_turn
        )?;
    }
    if let Some(length) = acceptance {
        writeln!(out, "guesses {length:10.1} tokens for each step that had any")?;
    }
    Ok(())
}
