//! `tandem worker`

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::task::JoinSet;

#[derive(clap::Args)]
pub struct Args {
    /// The coordinator's --cluster address
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    join: String,
    /// How this worker appears in status and errors [default: the host name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    devices: crate::devices::Args,
    #[command(flatten)]
    token: crate::token::Args,
}

pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let valid =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    valid.then(|| text.into()).ok_or("expected HOST:PORT, such as 192.168.1.10:7070")
}

pub fn run(args: Args) -> Result<()> {
    let identity = Arc::new(args.token.identity()?);
    let name = args.name.or_else(sysinfo::System::host_name).unwrap_or_else(|| "worker".into());
    let workers = args.devices.workers(&name)?;
    ensure!(!workers.is_empty(), "a worker needs a device, but --devices is none");
    crate::block_on(async {
        let mut sessions = JoinSet::new();
        for worker in workers {
            let (address, identity) = (args.join.clone(), identity.clone());
            sessions.spawn(async move { tandem_worker::join(worker, &address, &identity).await });
        }
        tokio::select! {
            Some(ended) = sessions.join_next() => match ended?? {},
            () = crate::interrupted() => Ok(()),
        }
    })
}
