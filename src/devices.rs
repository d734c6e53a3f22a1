//! From `--devices`, `--threads` and `--memory` to this process's workers.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use tandem_kernels::{Cuda, Device, Wgpu};
use tandem_worker::Worker;

use crate::cards::Card;

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Args {
    /// auto, none, or a list such as cuda:0,wgpu:1 or cpu,cpu: one worker each
    #[arg(long, default_value = "auto", value_name = "LIST")]
    pub devices: String,
    /// Threads for each CPU worker [default: the cores, shared out]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The most memory to use on each device, such as 8GiB [default: what is free, less a reserve]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    memory: Option<u64>,
    /// In place of the devices.
    #[arg(skip)]
    pub assumed: Vec<&'static Card>,
}

const MAX_THREADS: usize = 1024;

/// The GPUs that can be used, by CUDA where it can. One that is there and cannot be used is worth a warning.
fn gpus() -> Vec<Device> {
    let (mut gpus, mut taken) = (Vec::new(), Vec::new());
    let mut add = |device: Device, opened: tandem_kernels::Result<()>| match opened {
        Ok(()) => gpus.push(device),
        Err(error) => tracing::warn!("{device} is left out: {error}"),
    };
    for ordinal in 0..Cuda::count().unwrap_or(0) {
        let uuid = Cuda::new(ordinal).and_then(|cuda| cuda.uuid());
        add(Device::Cuda(ordinal), uuid.map(|uuid| taken.push(uuid)));
    }
    for ordinal in Wgpu::beside_cuda(&taken) {
        add(Device::Wgpu(ordinal), Wgpu::new(ordinal).map(drop));
    }
    gpus
}

impl Args {
    pub fn resolve(&self) -> Result<Vec<Device>> {
        if !self.assumed.is_empty() {
            return Ok(self.assumed.iter().enumerate().map(|(ordinal, card)| card.device(ordinal)).collect());
        }
        let names: Vec<&str> = self.devices.split(',').map(str::trim).collect();
        let cpus = names.iter().filter(|&&name| name == "cpu").count().max(1);
        let threads = self.threads.map_or((Device::cores() / cpus).max(1), usize::from);
        ensure!(threads <= MAX_THREADS, "--threads is at most {MAX_THREADS}");
        let parse = |&name: &&str| {
            let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
            match (name, kind, ordinal.parse()) {
                ("cpu", ..) => Ok(Device::Cpu { threads }),
                ("reference", ..) => Ok(Device::Reference),
                (_, "cuda", Ok(ordinal)) => Ok(Device::Cuda(ordinal)),
                (_, "wgpu", Ok(ordinal)) => Ok(Device::Wgpu(ordinal)),
                _ => bail!(
                    "unknown device {name:?}: use auto, none, or a list of cpu, cuda:N, wgpu:N and reference"
                ),
            }
        };
        match names[..] {
            ["none"] => Ok(Vec::new()),
            ["auto"] => Ok(Some(gpus())
                .filter(|gpus| !gpus.is_empty())
                .unwrap_or_else(|| vec![Device::Cpu { threads }])),
            _ => names.iter().map(parse).collect(),
        }
    }

    /// One worker for each device. If there are several, their names are numbered.
    pub fn workers(&self, name: &str) -> Result<Vec<Worker>> {
        self.workers_for(name, false)
    }

    /// For a model with `experts`, `auto` adds to any cards a CPU for those that do not fit them.
    pub fn workers_for(&self, name: &str, experts: bool) -> Result<Vec<Worker>> {
        let devices = self.resolve()?;
        let helped = experts && (self.devices == "auto" || !self.assumed.is_empty()) && devices[0].is_card();
        let has_cpu = devices.iter().any(|device| matches!(device, Device::Cpu { .. }));
        ensure!(
            has_cpu || helped || self.threads.is_none(),
            "--threads has no effect, as this process has no CPU worker"
        );
        ensure!(!devices.is_empty() || self.memory.is_none(), "--memory has no effect with --devices none");
        let worker = |(index, &device): (usize, &Device)| {
            let name = if devices.len() == 1 { name.into() } else { format!("{name}-{index}") };
            let worker = match self.assumed.get(index) {
                Some(card) => Worker::described(name, device, card.probe(), self.memory),
                None => Worker::new(name, device, self.memory),
            };
            worker.with_context(|| format!("cannot use {device}"))
        };
        let helper = helped.then(|| {
            let (name, threads) = (format!("{name}-cpu"), self.threads.map_or(Device::cores(), usize::from));
            let worker = if self.assumed.is_empty() {
                Worker::new(name, Device::Cpu { threads }, None)
            } else {
                let (cpu, probe) = crate::cards::desktop();
                Worker::described(name, cpu, probe, None)
            };
            worker.context("cannot use the CPU")
        });
        devices.iter().enumerate().map(worker).chain(helper).collect()
    }
}
