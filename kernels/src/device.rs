//! The devices that a user can name, and how each becomes a backend.

use std::fmt;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::{Backend, Cpu, Cuda, Reference, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Reference,
    Cpu { threads: usize },
    Cuda(usize),
}

/// What the planner needs to know of a device.
#[derive(Clone, Debug)]
pub struct Probe {
    pub description: String,
    /// Equal for devices on one host that draw on the same memory.
    pub memory_pool: String,
    pub free_memory: u64,
    /// What is left free by default, for the driver or for other programs.
    pub reserve: u64,
    /// Bytes a second.
    pub bandwidth: f64,
    /// The most that weights grow when they are packed.
    pub weight_growth: f64,
    /// The prefill step at which the device reaches its speed.
    pub prefill_rows: u32,
}

impl Device {
    /// The physical cores that this process may use.
    pub fn cores() -> usize {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
    }

    pub fn probe(self) -> Result<Probe> {
        match self {
            Self::Reference => Ok(host_probe("plain code", 1e8)),
            Self::Cpu { threads } => {
                let how = if threads == 1 { "1 thread".into() } else { format!("{threads} threads") };
                Ok(host_probe(&how, Cpu::bandwidth(threads)))
            }
            Self::Cuda(ordinal) => Cuda::new(ordinal)?.probe(),
        }
    }

    pub fn open(self) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Reference => Box::<Reference>::default(),
            Self::Cpu { threads } => Box::new(Cpu::new(threads)?),
            Self::Cuda(ordinal) => Box::new(Cuda::new(ordinal)?),
        })
    }
}

fn host_probe(how: &str, bandwidth: f64) -> Probe {
    let wanted = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing())
        .with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted);
    let container =
        system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    let free_memory = system.available_memory().min(container);
    Probe {
        description: format!("{}, {how}", system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim())),
        memory_pool: "RAM".into(),
        free_memory,
        reserve: free_memory / 5,
        bandwidth,
        weight_growth: 1.1,
        prefill_rows: 256,
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Reference => write!(formatter, "reference"),
            Self::Cpu { .. } => write!(formatter, "cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}
