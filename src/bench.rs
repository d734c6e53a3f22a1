//! `tandem bench`: requests of random tokens, through the same scheduler and links as any other.

use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use tandem_coordinator::{Coordinator, Generation, Request, SLOTS};
use tandem_step::{PAGE_TOKENS, Sampling};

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
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=SLOTS as i64))]
    streams: u32,
    /// Runs of each test, of which the median is reported
    #[arg(long, default_value = "3", value_name = "N")]
    repeat: NonZeroUsize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

struct Bench {
    coordinator: Coordinator,
    vocab: u32,
    streams: usize,
    rng: fastrand::Rng,
}

/// Waits for `most` tokens, or for the end of the answer, and returns how many came.
async fn take(generation: &mut Generation, most: usize) -> Result<usize> {
    for taken in 0..most {
        if generation.recv().await.transpose()?.is_none() {
            return Ok(taken);
        }
    }
    Ok(most)
}

impl Bench {
    /// Returns when every stream has read its prompt, and the seconds that took.
    async fn start(&mut self, prompt: usize, max_tokens: Option<usize>) -> Result<(Vec<Generation>, f64)> {
        let prompts: Vec<Vec<u32>> =
            (0..self.streams).map(|_| (0..prompt).map(|_| self.rng.u32(..self.vocab)).collect()).collect();
        let (start, mut generations) = (Instant::now(), Vec::new());
        for prompt in prompts {
            let request = Request::new(prompt, max_tokens, Sampling::GREEDY);
            generations.push(self.coordinator.generate(request).await?);
        }
        for generation in &mut generations {
            take(generation, 1).await?;
        }
        Ok((generations, start.elapsed().as_secs_f64()))
    }

    async fn prefill(&mut self, tokens: usize) -> Result<f64> {
        Ok((self.streams * tokens) as f64 / self.start(tokens, Some(1)).await?.1)
    }

    /// Times only tokens that come after all streams have read their prompts. On a busy host, a fast
    /// model may have run some or all of the way to the end of the context by then.
    async fn decode(&mut self, depth: usize, tokens: usize) -> Result<f64> {
        loop {
            let (mut generations, _) = self.start(depth.max(1), None).await?;
            for generation in &mut generations {
                while let Ok(early) = generation.try_recv() {
                    early?;
                }
            }
            let (start, mut timed) = (Instant::now(), 0);
            for generation in &mut generations {
                timed += take(generation, tokens).await?;
            }
            if timed > 0 {
                return Ok(timed as f64 / start.elapsed().as_secs_f64());
            }
        }
    }
}

fn median(mut runs: Vec<f64>) -> Option<f64> {
    runs.sort_by(f64::total_cmp);
    Some((runs.get(runs.len() / 2)? + runs[(runs.len() - 1) / 2]) / 2.0)
}

pub fn run(mut args: Args) -> Result<()> {
    let [prompt, generate, depth, streams] =
        [args.prompt, args.generate, args.depth, args.streams].map(|count| count as usize);
    ensure!(prompt + generate > 0, "--prompt and --generate are both 0, so there is nothing to measure");
    ensure!(generate > 0 || depth == 0, "--depth has no effect with --generate 0");
    args.cluster.speculate.get_or_insert("off".into());
    let model = args.cluster.open()?;
    // Streams that have read their prompts go on decoding while the others read theirs, once for each chunk.
    let early = (streams - 1) * depth.div_ceil(PAGE_TOKENS);
    let needed = (prompt + 1).max(depth + early + generate + 2);
    let context = *args.cluster.context.get_or_insert(NonZeroUsize::new(needed).expect("there are tokens"));
    let most = model.spec().context.min(context.get());
    ensure!(needed <= most, "this benchmark needs a context of {needed} tokens, and there are {most}");
    args.cluster.extra_pages = (streams - 1) * (most.div_ceil(PAGE_TOKENS) + 1);

    let (status, prefill, decode) = crate::block_on(args.cluster.with(&model, async |coordinator| {
        let status = crate::cluster::ready(&coordinator).await;
        let mut bench = Bench {
            coordinator,
            vocab: model.spec().vocab as u32,
            streams,
            rng: fastrand::Rng::with_seed(0),
        };
        let (mut prefill, mut decode) = (Vec::new(), Vec::new());
        for _ in 0..args.repeat.get() * usize::from(prompt > 0) {
            prefill.push(bench.prefill(prompt).await?);
        }
        for _ in 0..args.repeat.get() * usize::from(generate > 0) {
            decode.push(bench.decode(depth, generate).await?);
        }
        Ok((status, prefill, decode))
    }))?;

    let mut out = std::io::stdout();
    if args.json {
        let crate::cluster::Args { devices, kv, speculate, verify, .. } = &args.cluster;
        let report = json!({
            "prefill_tok_s": median(prefill.clone()),
            "decode_tok_s": median(decode.clone()),
            "prefill_runs": prefill,
            "decode_runs": decode,
            "hardware": status.stages.iter().map(|stage| &stage.device).collect::<Vec<_>>(),
            "plan": status.stages,
            "model": status.model,
            "model_hash": model.hash(),
            "settings": {
                "prompt": prompt, "generate": generate, "depth": depth, "streams": streams, "context": status.context,
                "devices": devices.devices, "kv": kv, "speculate": speculate, "verify": verify,
            },
            "commit": env!("TANDEM_COMMIT"),
        });
        return Ok(writeln!(out, "{report}")?);
    }
    write!(out, "{}", crate::status::plan(&status))?;
    if let Some(speed) = median(prefill) {
        writeln!(out, "prefill {speed:10.1} tokens/s  ({streams} x {prompt} tokens)")?;
    }
    if let Some(speed) = median(decode) {
        writeln!(out, "decode  {speed:10.1} tokens/s  ({streams} x {generate} tokens at depth {depth})")?;
    }
    Ok(())
}
