//! The devices that a user can name, and how each becomes a backend.

use std::fmt;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tandem_model::Sizes;

use crate::{Backend, Cpu, Cuda, Error, Reference, Result, Wgpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Reference,
    Cpu { threads: usize },
    Cuda(usize),
    Wgpu(usize),
}

/// What the planner needs to know of a device.
#[derive(Clone, Debug)]
pub struct Probe {
    pub description: String,
    /// Equal for devices on one host that draw on the same memory.
    pub memory_pool: String,
    /// Equal for devices that run on the same card or cores, and how much of those this one keeps busy.
    pub hardware: String,
    pub part: f64,
    pub free_memory: u64,
    /// What is left free by default, for the driver or for other programs.
    pub reserve: u64,
    /// Bytes a second.
    pub bandwidth: f64,
    /// Operations a second in prefill. It is an estimate.
    pub compute: f64,
    /// The latency in seconds and the bandwidth with which it reaches other ranks on its host.
    pub bus: (f64, f64),
    pub sizes: Sizes,
    /// The prefill step at which the device reaches its speed.
    pub prefill_rows: u32,
}

impl Device {
    /// The physical cores that this process may use.
    pub fn cores() -> usize {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
    }

    pub fn is_card(self) -> bool {
        !matches!(self, Self::Reference | Self::Cpu { .. })
    }

    /// For a test to hold while it uses a card. Loading or freeing waits for all of the process's kernels there, which
    /// would stall another test's ranks, whose kernels wait for each other.
    #[cfg(any(test, feature = "faults"))]
    pub fn take_turn(self) -> Option<std::sync::MutexGuard<'static, ()>> {
        static CARD: std::sync::Mutex<()> = std::sync::Mutex::new(());
        matches!(self, Self::Cuda(_)).then(|| CARD.lock().unwrap_or_else(std::sync::PoisonError::into_inner))
    }

    pub fn probe(self) -> Result<Probe> {
        match self {
            Self::Reference => Ok(Probe { compute: 1e9, ..host_probe("plain code", 1, 1e8)? }),
            Self::Cpu { threads } => {
                let how = if threads == 1 { "1 thread".into() } else { format!("{threads} threads") };
                host_probe(&how, threads, Cpu::bandwidth(threads))
            }
            Self::Cuda(ordinal) => Cuda::new(ordinal)?.probe(),
            Self::Wgpu(ordinal) => Wgpu::new(ordinal)?.probe(),
        }
    }

    pub fn open(self) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Reference => Box::<Reference>::default(),
            Self::Cpu { threads } => Box::new(Cpu::new(threads)?),
            Self::Cuda(ordinal) => Box::new(Cuda::new(ordinal)?),
            Self::Wgpu(ordinal) => Box::new(Wgpu::new(ordinal)?),
        })
    }
}

pub(crate) fn host_probe(how: &str, threads: usize, bandwidth: f64) -> Result<Probe> {
    let wanted = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing())
        .with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted)
        .map_err(|error| Error::Unavailable(format!("the free memory cannot be found: {error}")))?;
    let container =
        system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    let free_memory = system.available_memory().min(container);
    Ok(Probe {
        description: format!("{}, {how}", system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim())),
        // Containers on one machine have different host names, but the same kernel.
        hardware: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .or_else(|_| System::host_name())
            .unwrap_or_default(),
        part: (threads as f64 / System::physical_core_count().unwrap_or(threads) as f64).min(1.0),
        ..Cpu::describe(threads, free_memory, bandwidth)
    })
}

impl Cpu {
    /// So many cores, which need not be present.
    pub fn describe(threads: usize, free_memory: u64, bandwidth: f64) -> Probe {
        Probe {
            description: String::new(),
            memory_pool: "RAM".into(),
            hardware: String::new(),
            part: 1.0,
            free_memory,
            reserve: free_memory / 5,
            bandwidth,
            // Between what a core with AVX2 and one with AVX-512 were measured at.
            compute: 4e11 * threads as f64,
            bus: (3e-6, 5e9),
            sizes: Self::sizes(),
            prefill_rows: 256,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Reference => write!(formatter, "reference"),
            Self::Cpu { .. } => write!(formatter, "cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
            Self::Wgpu(ordinal) => write!(formatter, "wgpu:{ordinal}"),
        }
    }
}
