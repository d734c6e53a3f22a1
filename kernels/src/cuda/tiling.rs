//! How each kernel is specialised to a device and to a model's shapes.

use std::fmt;

use tandem_model::Format;
use tandem_step::{PAGE_TOKENS, Phase};

use super::arguments::Ending;
use super::packing::tile_bytes;
use crate::Heads;

/// The row counts that decode kernels are compiled for.
pub(super) const DECODE_SIZES: [usize; 3] = [1, 8, 16];
pub(super) const VOCABULARY_SLICES: usize = 128;
/// Strips in one job of the prefill matrix kernel.
pub(super) const PREFILL_STRIPS: usize = 8;
pub(super) const MAX_PREFILL_ROWS: usize = 256;
/// Shared memory that the system keeps for each block.
const BLOCK_OVERHEAD: usize = 1024;


/// What a device offers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub architecture: u32,
    /// Warpgroup matrix instructions and bulk copies.
    pub hopper: bool,
    pub dependent_launch: bool,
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
}

impl Kernel {
    pub fn new(name: &'static str, threads: usize) -> Self {
        Self { name, constants: Vec::new(), threads, shared_bytes: 0 }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.constants.push((name, value.to_string()));
        self
    }

    fn shared(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn options(&self, target: &Target) -> Vec<String> {
        let suffix = if target.hopper { "a" } else { "" };
        let general = [
            format!("--gpu-architecture=sm_{}{suffix}", target.architecture),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            // Contraction may differ between two specialisations of one source, and their bits must not.
            "--fmad=false".into(),
            format!("-DHOPPER={}", u8::from(target.hopper)),
            format!("-DDEPENDENT_LAUNCH={}", u8::from(target.dependent_launch)),
            format!("-DSHARED_BYTES={}", self.shared_bytes),
        ];
        general.into_iter().chain(self.constants.iter().map(|(name, value)| format!("-D{name}={value}"))).collect()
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

fn slot_bytes(formats: &[Format]) -> usize {
    formats.iter().map(|&format| tile_bytes(format)).max().expect("a matrix has a segment")
}

fn product(name: &'static str, threads: usize, formats: &[Format], tiles: usize) -> Kernel {
    let kernel = Kernel::new(name, threads).with("SEGMENTS", formats.len()).with("TILES", tiles).with("SLOT_BYTES", slot_bytes(formats));
    formats.iter().zip(["FORMAT_0", "FORMAT_1", "FORMAT_2"]).fold(kernel, |kernel, (format, name)| kernel.with(name, format))
}

pub(super) fn embed(format: Format, tiles: usize) -> Kernel {
    Kernel::new("embed", 512).with("FORMAT", format).with("TILES", tiles)
}

pub(super) fn normalize(phase: Phase, tiles: usize) -> Kernel {
    let warps = tiles.min(if phase == Phase::Prefill { 8 } else { 16 });
    Kernel::new("normalize", 32 * warps).with("PROMPT", phase == Phase::Prefill).with("TILES", tiles).with("WARPS", warps)
}

pub(super) fn sampling() -> [Kernel; 2] {
    [("scan_logits", 256), ("draw_token", 512)].map(|(name, threads)| Kernel::new(name, threads).with("SLICES", VOCABULARY_SLICES))
}

/// The attention kernels for one shape.
pub(super) struct Attention {
    pub prefill_heads: Kernel,
    pub prefill: Kernel,
    /// Queries in one block of `prefill`.
    pub block_queries: usize,
    pub decode: Kernel,
    pub merge: Kernel,
    pub splits: usize,
}

impl Target {
    /// How many blocks with this much shared memory fit on one processor.
    fn resident(&self, shared_bytes: usize) -> usize {
        (self.shared_bytes + BLOCK_OVERHEAD) / (shared_bytes + BLOCK_OVERHEAD)
    }

    /// The kernel, and the blocks that fill the device. `norms` fuses the norm, for one row only.
    pub fn decode_product(&self, formats: &[Format], tiles: usize, rows: usize, norms: bool) -> (Kernel, usize) {
        let slot = slot_bytes(formats);
        let most_warps = 8;
        let shared = |warps: usize, stages: usize, rows: usize| {
            let row = if rows == 1 { 512 * tiles } else { 16 };
            (warps * (stages * (slot + 8) + 1028) + row + 4 * tiles).next_multiple_of(16)
        };
        // With dependent launch, half of a processor is left for the next kernel.
        let budget = if self.dependent_launch { (self.shared_bytes - BLOCK_OVERHEAD) / 2 } else { self.shared_bytes };
        // The warp count fixes the order of summation, so it may not depend on `rows`.
        let fits = |warps: &usize| shared(*warps, 2, 1) <= budget && shared(*warps, 2, 16) <= self.shared_bytes;
        let busy = |warps: &usize| 10 * tiles >= 9 * tiles.next_multiple_of(*warps);
        let warps = (1..=most_warps.min(tiles)).rev().filter(fits).find(busy).unwrap_or(1);
        let blocks = (most_warps / warps).min(budget / (shared(warps, 2, rows) + BLOCK_OVERHEAD)).max(1);
        let room = (budget + BLOCK_OVERHEAD) / blocks - BLOCK_OVERHEAD;
        let stages = (2..=8).rfind(|&stages| shared(warps, stages, rows) <= room).unwrap_or(2);
        let resident = if self.dependent_launch && rows == 1 { 2 * blocks } else { blocks };
        let kernel = product("decode_product", 32 * warps, formats, tiles).shared(shared(warps, stages, rows));
        let kernel = kernel.with("ROWS", rows).with("WARPS", warps).with("STAGES", stages).with("NORMS", norms).with("EARLY", 0).with("RESIDENT", resident.min(16));
        (kernel, blocks * self.processors)
    }

    /// The kernel that finishes soonest on `groups` groups of strips, and its blocks.
    pub fn prefill_product(&self, formats: &[Format], tiles: usize, ending: Ending, groups: usize, rows: usize) -> (Kernel, usize) {
        let ring = |stages: usize| PREFILL_STRIPS * stages * slot_bytes(formats);
        let least_slabs = if self.hopper { 3 } else { 2 };
        let barriers = if self.hopper { 128 } else { 0 };
        let fits = |stages, size: usize| ring(stages) + least_slabs * size * 128 + barriers <= self.shared_bytes;
        let stages = if fits(2, 64) { 2 } else { 1 };
        let jobs = |size: usize| groups * rows.div_ceil(size);
        // Decoding the weights costs about as much as multiplying 48 rows.
        let time = |size: &usize| jobs(*size).div_ceil(self.processors) * (size + 48);
        let sizes = [MAX_PREFILL_ROWS, 128, 64].into_iter().filter(|&size| fits(stages, size));
        let size = sizes.min_by_key(time).unwrap_or(64);
        let slabs = if self.hopper { ((self.shared_bytes - barriers - ring(stages)) / (size * 128)).min(4) } else { 2 };
        let shared = ring(stages) + slabs * size * 128 + barriers;
        let kernel = product("prefill_product", if self.hopper { 384 } else { 256 }, formats, tiles).shared(shared);
        let kernel = kernel.with("ROWS", size).with("STAGES", stages).with("SLABS", slabs);
        (kernel.with("ENDING", format!("Ending({})", ending as u32)), jobs(size).min(self.processors))
    }

    pub fn attention(&self, heads: Heads, rope_pairs: usize) -> Attention {
        let row_bytes = 2 * heads.size.next_multiple_of(64);
        let page_bytes = 2 * PAGE_TOKENS * row_bytes;
        // Large heads need the registers of a whole processor.
        let most_resident = if heads.size > 128 { 1 } else { 2 };
        let warps = if page_bytes + 128 * row_bytes <= self.shared_bytes { 8 } else { 4 };
        let prefill_shared = page_bytes + 16 * warps * row_bytes;
        let stages = if 2 * page_bytes + 16 * row_bytes <= self.shared_bytes { 2 } else { 1 };
        let partials = 16 * heads.group() * (heads.size + 2);
        let decode_shared = (stages * page_bytes).max(partials) + 16 * row_bytes;
        let resident = |shared| self.resident(shared).clamp(1, most_resident);
        let splits = (resident(decode_shared) * self.processors / heads.kv).clamp(1, 64);
        let kernel = |name, threads| {
            let kernel = Kernel::new(name, threads).with("QUERY_HEADS", heads.queries).with("KV_HEADS", heads.kv);
            let scale = std::f64::consts::LOG2_E / (heads.size as f64).sqrt();
            kernel.with("HEAD_SIZE", heads.size).with("ROPE_PAIRS", rope_pairs).with("SPLITS", splits).with("SCORE_SCALE", scale)
        };
        Attention {
            prefill_heads: kernel("prefill_heads", 256),
            prefill: kernel("prefill_attention", 32 * warps).shared(prefill_shared).with("WARPS", warps).with("RESIDENT", if self.hopper { resident(prefill_shared) } else { 1 }),
            block_queries: 16 * warps,
            decode: kernel("decode_attention", 256).shared(decode_shared).with("STAGES", stages).with("RESIDENT", resident(decode_shared)),
            merge: kernel("merge_splits", heads.size / 2).with("MERGE_EARLY", 1),
            splits,
        }
    }
}
