//! What `run`, `serve` and `bench` share: a coordinator, its local workers, and the door for remote ones.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tandem_coordinator::{Coordinator, Door, Forecast, Settings, State, Status};
use tandem_model::{FeedForward, Model};
use tandem_step::{KvType, Verify};
use tandem_transport::Node;

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder, or a hub name (owner/repo, owner/repo:Q4_K_M)
    pub model: String,
    #[command(flatten)]
    pub devices: crate::devices::Args,
    /// auto picks the fastest plan; layers and tensor use every device
    #[arg(long, value_enum, default_value = "auto")]
    split: Split,
    /// With --split tensor: the devices that share each layer; the groups are stages [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(2..))]
    ranks: Option<u8>,
    /// Tokens of prompt and answer that the KV cache holds [default: the most that fits]
    #[arg(long, value_name = "N")]
    pub context: Option<NonZeroUsize>,
    #[arg(skip)]
    pub most_context: Option<usize>,
    #[arg(skip)]
    pub wanted_context: usize,
    #[arg(skip)]
    pub extra_pages: usize,
    #[arg(skip)]
    pub slots: Option<usize>,
    /// The KV cache's type; q8 takes half the memory
    #[arg(long, default_value = "f16", value_parser = ["f16", "q8"])]
    pub kv: String,
    /// Guess tokens ahead where that pays, which changes no result [default: auto, but off in bench]
    #[arg(long, value_parser = ["auto", "off"])]
    pub speculate: Option<String>,
    /// Integrity checks: checksums and sampled audits, an audit of every operation, or none
    #[arg(long, default_value = "standard", value_parser = ["standard", "full", "off"])]
    pub verify: String,
    /// Accept remote workers on this TCP and UDP port
    #[arg(long, value_name = "HOST:PORT", value_parser = crate::worker::host_and_port)]
    cluster: Option<String>,
    /// Start once this many remote workers have joined [default: once the model fits]
    #[arg(long, value_name = "N", requires = "cluster")]
    wait_for: Option<usize>,
    #[command(flatten)]
    token: crate::token::Args,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Split {
    Auto,
    Layers,
    Tensor,
}

impl Args {
    /// Finds or downloads the model, and opens it.
    pub fn open(&self) -> Result<Arc<Model>> {
        Ok(Arc::new(Model::open(&tandem_hub::resolve(&self.model)?)?))
    }

    /// Starts a cluster and runs `work` beside it, from before it is ready.
    pub async fn with<T>(
        &self,
        model: &Arc<Model>,
        work: impl AsyncFnOnce(Coordinator) -> Result<T>,
    ) -> Result<T> {
        self.form(model, |settings, node| {
            let (coordinator, door, driver) = tandem_coordinator::start(model.clone(), settings, node);
            (door, async {
                tokio::select! {
                    result = work(coordinator) => result,
                    stopped = tokio::spawn(driver) => match stopped?? {},
                }
            })
        })
        .await
    }

    /// Gathers the workers, and gives the plan that they would be given.
    pub async fn forecast(&self, model: &Arc<Model>) -> Result<Forecast> {
        self.form(model, |settings, _| {
            let (door, forecast) = tandem_coordinator::forecast(model.clone(), settings);
            (door, async { Ok(forecast.await) })
        })
        .await
    }

    /// Leads workers to the door that `start` gives, for as long as its future runs.
    async fn form<T, F: Future<Output = Result<T>>>(
        &self,
        model: &Arc<Model>,
        start: impl FnOnce(Settings, Node) -> (Door, F),
    ) -> Result<T> {
        ensure!(
            self.split == Split::Tensor || self.ranks.is_none(),
            "--ranks has no effect without --split tensor"
        );
        ensure!(
            self.cluster.is_some() || self.token.token_file.is_none(),
            "--token-file has no effect without --cluster"
        );
        let (node, entrance) = match &self.cluster {
            Some(address) => {
                let identity = self.token.identity()?;
                let (listener, node) = Node::listen(address, &identity).await.with_context(|| {
                    format!("cannot listen for workers on {address}; choose another --cluster")
                })?;
                eprintln!("Workers can join at {}", listener.local_addr()?);
                (node, Some((listener, identity)))
            }
            None => (Node::default(), None),
        };
        let experts = matches!(model.spec().layers[0].feed_forward, FeedForward::Experts(_));
        let workers =
            self.devices.workers_for("local", experts && self.split == Split::Auto && entrance.is_none())?;
        ensure!(
            !workers.is_empty() || entrance.is_some(),
            "with --devices none, accept remote workers by --cluster"
        );
        let (least, remote) =
            (self.ranks.map_or(2, usize::from), entrance.as_ref().map_or(Some(0), |_| self.wait_for));
        ensure!(
            self.split != Split::Tensor || remote.is_none_or(|remote| workers.len() + remote >= least),
            "--split tensor needs {least} devices or more, as in --devices cuda:0,cuda:1"
        );
        let settings = Settings {
            name: tandem_hub::display_name(&self.model),
            split: match self.split {
                Split::Auto => tandem_coordinator::Split::Auto,
                Split::Layers => tandem_coordinator::Split::Layers,
                Split::Tensor => tandem_coordinator::Split::Tensor,
            },
            ranks: self.ranks.map(usize::from),
            slots: self.slots,
            context: self.context.map(usize::from),
            most_context: self.most_context,
            wanted_context: self.wanted_context,
            extra_pages: self.extra_pages,
            keep_failing_devices: false,
            local_workers: workers.len(),
            remote_workers: remote,
            kv: if self.kv == "q8" { KvType::Q8 } else { KvType::F16 },
            verify: match self.verify.as_str() {
                "full" => Verify::Full,
                "off" => Verify::Off,
                _ => Verify::Standard,
            },
            speculate: self.speculate.as_deref() != Some("off"),
        };
        let (door, work) = start(settings, node.clone());
        for worker in workers {
            let (model, door) = (model.clone(), door.clone());
            tokio::spawn(worker.serve_locally(node.clone(), model, move |reports| door.admit(reports)));
        }
        let listen = async {
            if let Some((listener, identity)) = entrance {
                door.listen(listener, &identity).await?;
            }
            std::future::pending::<Result<!>>().await
        };
        tokio::select! {
            result = work => result,
            Err(error) = listen => Err(error),
        }
    }
}

/// Shows what the cluster is waiting for, and how far each worker has loaded, until it is ready.
pub async fn ready(coordinator: &Coordinator) -> Status {
    let style = ProgressStyle::with_template("{prefix:20} {wide_bar} {bytes}/{total_bytes} {msg}")
        .expect("it is valid");
    let (mut changes, display, mut bars, mut shown) =
        (coordinator.watch(), MultiProgress::new(), Vec::new(), String::new());
    loop {
        let status = changes.borrow_and_update().clone();
        bars.resize_with(status.stages.len(), || {
            display.add(ProgressBar::no_length().with_style(style.clone()))
        });
        for (bar, stage) in bars.iter().zip(&status.stages) {
            bar.set_prefix(stage.worker.clone());
            bar.set_length(stage.weight_bytes);
            bar.set_position(stage.loaded_bytes);
            bar.set_message(if stage.loaded_bytes == stage.weight_bytes && stage.kernels.is_empty() {
                "preparing"
            } else {
                ""
            });
        }
        match status.state {
            State::Ready => return status,
            State::Waiting if status.detail != shown && !status.detail.is_empty() => {
                display.suspend(|| eprintln!("Waiting: {}", status.detail));
                shown = status.detail;
            }
            _ => (),
        }
        if changes.changed().await.is_err() {
            // The coordinator has stopped, and its error ends the program.
            std::future::pending::<()>().await;
        }
    }
}
