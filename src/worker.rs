//! `tandem worker`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tandem_worker::Cache;

#[derive(clap::Args)]
pub struct Args {
    /// The coordinator's --cluster address [default: find it on the local network]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    join: Option<String>,
    /// How this worker appears in status and errors [default: the host name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    devices: crate::devices::Args,
    /// Where to keep weights between starts [default: tandem/weights in $XDG_CACHE_HOME or ~/.cache]
    #[arg(long, value_name = "FOLDER")]
    cache: Option<PathBuf>,
    /// The most that they may take there; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value = "64GiB", value_parser = |text: &str| parse_size::parse_size(text))]
    cache_size: u64,
    #[command(flatten)]
    token: crate::token::Args,
}

pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let valid =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    valid.then(|| text.into()).ok_or("expected HOST:PORT, such as 192.168.1.10:7070")
}

impl Args {
    fn cache(&self) -> Result<Option<Cache>> {
        if self.cache_size == 0 {
            ensure!(self.cache.is_none(), "--cache has no effect with --cache-size 0");
            return Ok(None);
        }
        let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let usual = caches.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let advice = "choose a folder by --cache, or keep none by --cache-size 0";
        let folder = self.cache.clone().or(usual.map(|caches| caches.join("tandem/weights")));
        let folder =
            folder.with_context(|| format!("there is no home folder to keep weights in; {advice}"))?;
        let cache = Cache::open(&folder, self.cache_size);
        cache.map(Some).with_context(|| format!("cannot keep weights in {}; {advice}", folder.display()))
    }
}

pub fn run(args: Args) -> Result<()> {
    let (identity, cache) = (args.token.identity()?.into(), args.cache()?);
    let name = args.name.or_else(|| sysinfo::System::host_name().ok()).unwrap_or_else(|| "worker".into());
    let workers = args.devices.workers(&name)?;
    ensure!(!workers.is_empty(), "a worker needs a device, but --devices is none");
    crate::block_on(async {
        tokio::select! {
            biased;
            () = crate::interrupted() => tracing::info!("leaving the cluster"),
            ended = tandem_worker::join(&workers, args.join.as_deref(), identity, cache) => match ended? {},
        }
        Ok(())
    })
}
