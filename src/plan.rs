//! `tandem plan`

use std::io::Write;

use anyhow::{Result, bail};
use tandem_coordinator::{Forecast, StageStatus};

use crate::cards::Card;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: crate::cluster::Args,
    /// Plan for these cards in one machine, such as rtx3090,rtx3090, in place of its devices
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = Card::named)]
    #[arg(conflicts_with_all = ["devices", "threads"])]
    assume: Vec<&'static Card>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(mut args: Args) -> Result<()> {
    args.cluster.devices.assumed = args.assume;
    let model = args.cluster.open()?;
    let forecast = crate::block_on(args.cluster.forecast(&model))?;
    let mut out = std::io::stdout();
    if args.json {
        writeln!(out, "{}", serde_json::to_string(&forecast)?)?;
    }
    match &forecast.refusal {
        Some(refusal) => bail!("{refusal}"),
        None if args.json => Ok(()),
        None => Ok(write!(out, "{}", describe(&forecast))?),
    }
}

fn describe(forecast: &Forecast) -> String {
    let Forecast { model, context, max_context, slots, snapshots, prefill_rows, .. } = forecast;
    let Forecast { prefill_tok_s, decode_tok_s, decode_tok_s_when_full, .. } = forecast;
    let reasons: String = forecast.reasons.iter().map(|reason| format!("\n{reason}")).collect();
    let more = match max_context > context {
        true => format!(
            " --context could be up to {max_context}, perhaps with fewer requests at once or less speed."
        ),
        false => " That is the largest that would fit.".into(),
    };
    format!(
        "{model} fits, with a context of {context} tokens.{more}\n\n{}\n\
         Requests at once: {slots}. Snapshots of recurrent state: {snapshots}. Prompt tokens in a step: {prefill_rows}.\n\
         Predicted tokens a second: prefill {prefill_tok_s:.0}, decode {decode_tok_s:.1}, and \
         {decode_tok_s_when_full:.1} at the end of the context.{reasons}\n",
        table(&forecast.stages)
    )
}

/// One line for each rank, with its memory in MiB.
fn table(stages: &[StageStatus]) -> String {
    let heads = "worker device layers share weights KV state scratch total unused reserve";
    let mut rows = vec![Vec::from_iter(heads.split(' ').map(String::from))];
    for stage in stages {
        let StageStatus {
            layers,
            held_weight_bytes,
            kv_bytes,
            state_bytes,
            scratch_bytes,
            planned_bytes,
            ..
        } = stage;
        let unused = &stage.offered_bytes.saturating_sub(*planned_bytes);
        let sizes = [
            held_weight_bytes,
            kv_bytes,
            state_bytes,
            scratch_bytes,
            planned_bytes,
            unused,
            &stage.reserve_bytes,
        ];
        let (layers, share) =
            (format!("{}-{}", layers.start, layers.end - 1), format!("{:.0}%", 100.0 * stage.share));
        let words = [stage.worker.clone(), stage.device.clone(), layers, share];
        rows.push(words.into_iter().chain(sizes.map(|bytes| format!("{} MiB", bytes >> 20))).collect());
    }
    let cell = |(column, text): (usize, &String)| {
        let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        if column < 2 { format!("{text:width$}") } else { format!("{text:>width$}") }
    };
    rows.iter().map(|row| Vec::from_iter(row.iter().enumerate().map(cell)).join("  ") + "\n").collect()
}
