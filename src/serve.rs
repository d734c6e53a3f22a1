//! `tandem serve`

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tandem_api::{Settings, Text, Tls};
use tandem_transport::Token;
use tokio::net::TcpListener;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: crate::cluster::Args,
    /// The address to serve on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to serve on; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that clients must send [default: none on loopback, and a new one elsewhere]
    #[arg(long, env = "TANDEM_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Serve with TLS, by this certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How long open answers may still take after SIGTERM or Ctrl-C
    #[arg(long, default_value_t = 25, value_name = "SECONDS")]
    drain: u64,
}

fn tls(certificate: &Path, key: &Path) -> Result<Tls> {
    let read = |path: &Path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    Tls::from_pem(&read(certificate)?, &read(key)?).map_err(|cause| {
        anyhow!("cannot serve TLS with {} and {}: {cause}", certificate.display(), key.display())
    })
}

pub fn run(args: Args) -> Result<()> {
    // Before the model, which may take long to download.
    let listener = std::net::TcpListener::bind((args.host.as_str(), args.port)).with_context(|| {
        format!("cannot listen on {}:{}; choose another --host or --port", args.host, args.port)
    })?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let api_key = match args.api_key {
        None if !address.ip().is_loopback() => {
            let key = Token::generate()?.to_string();
            eprintln!("Other machines can reach {address}, so clients must send this API key: {key}");
            Some(key)
        }
        key => key,
    };
    let tls =
        args.tls_cert.zip(args.tls_key).map(|(certificate, key)| tls(&certificate, &key)).transpose()?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let settings = Settings { api_key, tls, drain: Duration::from_secs(args.drain) };
    let model = args.cluster.open()?;
    let text = Text::open(&model)?;
    tandem_api::install_metrics()?;
    crate::block_on(args.cluster.with(&model, async |coordinator| {
        eprintln!("Listening on {scheme}://{address}");
        let watcher = coordinator.clone();
        tokio::spawn(async move {
            let status = crate::cluster::ready(&watcher).await;
            eprintln!("{}Ready, with a context of {} tokens", crate::status::plan(&status), status.context);
        });
        Ok(tandem_api::serve(
            TcpListener::from_std(listener)?,
            coordinator,
            text,
            settings,
            crate::interrupted,
        )
        .await?)
    }))
}
