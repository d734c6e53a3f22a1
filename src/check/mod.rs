//! `tandem check`

mod devices;
mod recall;

use std::io::Write;

use anyhow::{Context, Result, ensure};
use tandem_api::Text;

/// The context that recall is tested in by default.
const CONTEXT: usize = 16_384;

#[derive(clap::Args)]
#[command(mut_args(without_model))]
pub struct Args {
    #[command(flatten)]
    cluster: crate::cluster::Args,
}

/// The model may be left out, and then only the choice of devices has any effect.
fn without_model(arg: clap::Arg) -> clap::Arg {
    match arg.get_id().as_str() {
        "model" => arg.required(false).default_value("").hide_default_value(true),
        "devices" | "threads" => arg,
        "context" => {
            arg.requires("model").help("The tokens among which to recall [default: 16384, if they fit]")
        }
        _ => arg.requires("model"),
    }
}

/// A check that ran to its end, and did not pass. Its number is the exit status.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Failed {
    #[error("a device failed its checks")]
    Device = 3,
    #[error("the devices passed, but the model recalls too little at this depth; try a smaller --context")]
    Recall = 4,
}

pub fn run(Args { mut cluster }: Args) -> Result<()> {
    let model = (!cluster.model.is_empty()).then(|| cluster.open()).transpose()?;
    let text = model.as_deref().map(Text::open).transpose()?;
    let (mut out, mut sound, local) = (std::io::stdout(), true, cluster.devices.resolve()?);
    ensure!(model.is_some() || !local.is_empty(), "there is nothing to check; name a device or a model");
    for (index, &device) in local.iter().enumerate() {
        if !local[..index].contains(&device) {
            sound &= devices::check(device, &mut out).with_context(|| format!("cannot check {device}"))?;
        }
    }
    let mut recalls = true;
    if let Some((model, text)) = model.zip(text) {
        cluster.most_context = Some(CONTEXT);
        crate::block_on(cluster.with(&model, async |coordinator| {
            let status = crate::cluster::ready(&coordinator).await;
            writeln!(out, "{}, in a context of {} tokens", status.model, status.context)?;
            let recalled = recall::check(&coordinator, &text, status.context, &mut out).await;
            for incident in coordinator.status().incidents {
                writeln!(out, "  FAILED: {} ({}): {}", incident.worker, incident.device, incident.cause)?;
                sound = false;
            }
            recalls = if sound { recalled? } else { recalled.unwrap_or(false) };
            Ok(())
        }))?;
    }
    ensure!(sound, Failed::Device);
    ensure!(recalls, Failed::Recall);
    Ok(writeln!(out, "All checks passed.")?)
}
