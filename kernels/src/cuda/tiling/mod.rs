//! How each kernel is specialised to a device and to a model's shapes.

mod mixers;
mod products;

use std::fmt;
use std::hash::Hash;

pub(super) use mixers::*;
pub(super) use products::*;

/// The row counts that decode kernels are compiled for.
pub(super) const DECODE_SIZES: [usize; 3] = [1, 8, 16];
pub(super) const VOCABULARY_SLICES: usize = 128;
/// Shared memory that the system keeps for each block.
const BLOCK_OVERHEAD: usize = 1024;

/// What a device offers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub architecture: u32,
    /// Warpgroup matrix instructions and bulk copies.
    pub hopper: bool,
    /// Plain code for any card from sm_61, with no tensor cores. It keeps all data as the other tiers do, so that
    /// one of its operations can stand in for one of theirs.
    pub portable: bool,
    pub dependent_launch: bool,
    /// Kernels sum what they read.
    pub checked: bool,
    pub processors: usize,
    /// The most shared memory for one block.
    pub shared_bytes: usize,
}

/// A `.cu` file with its constants. The file's entry point has its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub name: &'static str,
    constants: Vec<(&'static str, String)>,
    pub threads: usize,
    pub shared_bytes: usize,
    /// The percentage of a processor's shared memory that is not to serve as a cache.
    pub carveout: usize,
    /// It is compiled for [`Target::plain`].
    pub plain: bool,
}

impl Kernel {
    pub fn new(name: &'static str, threads: usize) -> Self {
        Self { name, constants: Vec::new(), threads, shared_bytes: 0, carveout: 100, plain: false }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.constants.push((name, value.to_string()));
        self
    }

    fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn options(&self, target: &Target) -> Vec<String> {
        let target = if self.plain { target.plain() } else { *target };
        let suffix = if target.hopper { "a" } else { "" };
        let general = [
            format!("--gpu-architecture=sm_{}{suffix}", target.architecture),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            // Contraction may differ between two specialisations of one source, and their bits must not.
            "--fmad=false".into(),
            format!("-DHOPPER={}", u8::from(target.hopper)),
            format!("-DPORTABLE={}", u8::from(target.portable)),
            format!("-DDEPENDENT_LAUNCH={}", u8::from(target.dependent_launch)),
            format!("-DCHECKED={}", u8::from(target.checked)),
            format!("-DSHARED_BYTES={}", self.shared_bytes),
        ];
        general
            .into_iter()
            .chain(self.constants.iter().map(|(name, value)| format!("-D{name}={value}")))
            .collect()
    }

    /// What tells its code from any other's. The scale of attention's scores is only a number in that code.
    pub fn identity(&self) -> impl Hash {
        let constants = self.constants.iter().filter(|constant| constant.0 != "SCORE_SCALE");
        (self.name, Vec::from_iter(constants), self.plain)
    }

    /// The kernel's name with the weight formats that it reads.
    pub fn summary(&self) -> String {
        let formats = self.constants.iter().filter(|constant| constant.0.starts_with("FORMAT"));
        formats.fold(self.name.into(), |summary, (_, format)| summary + " " + format)
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.name)?;
        self.constants.iter().try_for_each(|(name, value)| write!(formatter, " {name}={value}"))
    }
}

pub(super) fn record() -> Kernel {
    Kernel::new("record", 256)
}

/// For sums, and for logits.
pub(super) fn exchanges() -> [Kernel; 2] {
    [Kernel::new("sum_ranks", 512), Kernel::new("gather_logits", 1024)]
}

pub(super) fn sampling() -> [Kernel; 3] {
    [("steer_logits", 256), ("scan_logits", 256), ("draw_token", 512)]
        .map(|(name, threads)| Kernel::new(name, threads).with("SLICES", VOCABULARY_SLICES))
}

impl Target {
    /// The same device, held to the portable tier.
    pub fn plain(&self) -> Self {
        Self { hopper: false, portable: true, shared_bytes: 48 << 10, ..*self }
    }

    /// How many blocks with this much shared memory fit on one processor.
    fn resident(&self, shared_bytes: usize) -> usize {
        (self.shared_bytes + BLOCK_OVERHEAD) / (shared_bytes + BLOCK_OVERHEAD)
    }
}
