//! How each kernel is specialised to a device and to a model's shapes.

use std::fmt;

use tandem_model::{Delta, Format};
use tandem_step::{PAGE_TOKENS, PREFILL_ALIGNMENT, Phase};

use super::arguments::Ending;
use super::packing::tile_bytes;
use crate::Heads;

/// The row counts that decode kernels are compiled for.
pub(super) const DECODE_SIZES: [usize; 3] = [1, 8, 16];
pub(super) const VOCABULARY_SLICES: usize = 128;
/// Strips in one job of the prefill matrix kernel.
pub(super) const PREFILL_STRIPS: usize = 8;
pub(super) const MAX_PREFILL_ROWS: usize = 256;
pub(super) const DELTA_CHUNK: usize = PREFILL_ALIGNMENT;
/// The sizes of the structures in `device/delta.cuh`, which checks them.
pub(super) const STATE_BYTES: usize = 70_160;
pub(super) const KEY_CHUNK_BYTES: usize = 8192;
pub(super) const VALUE_CHUNK_BYTES: usize = 5248;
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
        general
            .into_iter()
            .chain(self.constants.iter().map(|(name, value)| format!("-D{name}={value}")))
            .collect()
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

fn product(name: &'static str, threads: usize, formats: &[Format], tiles: usize, ending: Ending) -> Kernel {
    let kernel = Kernel::new(name, threads)
        .with("SEGMENTS", formats.len())
        .with("TILES", tiles)
        .with("ENDING", format!("Ending({})", ending as u32));
    formats
        .iter()
        .zip(["FORMAT_0", "FORMAT_1", "FORMAT_2", "FORMAT_3"])
        .fold(kernel, |kernel, (format, name)| kernel.with(name, format))
}

pub(super) fn embed(format: Format, tiles: usize) -> Kernel {
    Kernel::new("embed", 512).with("FORMAT", format).with("TILES", tiles)
}

pub(super) fn normalize(phase: Phase, tiles: usize) -> Kernel {
    let warps = tiles.min(if phase == Phase::Prefill { 8 } else { 16 });
    Kernel::new("normalize", 32 * warps)
        .with("PROMPT", phase == Phase::Prefill)
        .with("TILES", tiles)
        .with("WARPS", warps)
}

pub(super) fn sampling() -> [Kernel; 2] {
    [("scan_logits", 256), ("draw_token", 512)]
        .map(|(name, threads)| Kernel::new(name, threads).with("SLICES", VOCABULARY_SLICES))
}

/// A decode product's share of a processor's shared memory, where two kernels are to be resident at once.
///
/// The device puts a block wherever most would fit, so a processor with room for two may get both while
/// another gets none, which nearly doubles the kernel's time. Two wide blocks never fit together, and a narrow
/// kernel only ever follows a wide one, beside which there is room for just one block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seat {
    Wide,
    Narrow,
}

/// What a decode product multiplies.
#[derive(Clone, Copy)]
pub(super) struct Input {
    /// One of [`DECODE_SIZES`].
    pub rows: usize,
    /// The kernel norms its one row itself.
    pub norms: bool,
    /// For experts, with the tiles in one expert's strip.
    pub routed: Option<(Routing, usize)>,
}

/// How a row chooses its experts.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub experts: usize,
    pub used: usize,
    /// One more than `used` if there is a shared expert.
    pub choices: usize,
}

impl Routing {
    fn specialise(self, kernel: Kernel) -> Kernel {
        kernel.with("EXPERTS", self.experts).with("USED", self.used).with("CHOICES", self.choices)
    }
}

/// The kernels that take a prompt's rows to their experts and back, in order.
pub(super) fn dispatch(routing: Routing, tiles: usize) -> [Kernel; 4] {
    let warps = tiles.min(8);
    let kernels =
        [("route", 256), ("group_entries", 32), ("gather_rows", 32 * warps), ("combine_experts", 256)];
    kernels.map(|(name, threads)| {
        routing.specialise(Kernel::new(name, threads)).with("TILES", tiles).with("WARPS", warps)
    })
}

/// The kernel for decode, and then those for prefill, in order.
pub(super) fn delta(heads: Delta) -> [Kernel; 4] {
    let scan = Kernel::new("delta_scan", 160).shared(4 * (KEY_CHUNK_BYTES + VALUE_CHUNK_BYTES) + 272);
    let chunks = Kernel::new("delta_chunks", 32 * (2 + heads.value_heads / heads.key_heads));
    [Kernel::new("decode_delta", 512), chunks, scan, Kernel::new("delta_outputs", 256)].map(|kernel| {
        let kernel = kernel
            .with("KEY_HEADS", heads.key_heads)
            .with("VALUE_HEADS", heads.value_heads)
            .with("TILED", heads.tiled);
        kernel
            .with("STATE_BYTES", STATE_BYTES)
            .with("KEY_CHUNK_BYTES", KEY_CHUNK_BYTES)
            .with("VALUE_CHUNK_BYTES", VALUE_CHUNK_BYTES)
    })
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

    pub fn decode_product(
        &self,
        formats: &[Format],
        tiles: usize,
        ending: Ending,
        input: Input,
        seat: Seat,
    ) -> Kernel {
        let Input { rows, norms, routed } = input;
        let [narrow, wide] = match self.dependent_launch {
            true => [(self.shared_bytes - 3 * BLOCK_OVERHEAD) / 2, (self.shared_bytes + BLOCK_OVERHEAD) / 2],
            false => [self.shared_bytes; 2],
        };
        // All of the kernel's `Shared` but the ring.
        let rest = |warps: usize, rows: usize| {
            (if rows == 1 { 512 * tiles } else { 16 }) + 1028 * warps + 4 * tiles + 416
        };
        // Two rounds of the first and largest segment, and one of any.
        let least_ring = |warps: usize| warps * slot_bytes(formats).max(2 * tile_bytes(formats[0]));
        // The warp count fixes the order of summation, so it may depend on neither `rows` nor `seat`.
        let most_warps =
            |room| [8, 6, 4].into_iter().find(|&warps| least_ring(warps) + rest(warps, 1) <= room);
        let warps = most_warps(narrow).or(most_warps(self.shared_bytes)).unwrap_or(2);
        let room = if seat == Seat::Wide { wide } else { narrow };
        let ring = room.saturating_sub(rest(warps, rows)).max(least_ring(warps)) / 16 * 16;
        // It bounds the registers. Three leaves enough for a mixer's block beside this one.
        let resident = if !self.dependent_launch {
            1
        } else if rows == 1 {
            3
        } else {
            2
        };
        let kernel = product("decode_product", 32 * (warps + 1), formats, tiles, ending)
            .shared(ring + rest(warps, rows));
        let kernel =
            kernel.with("ROWS", rows).with("WARPS", warps).with("NORMS", norms).with("RING_BYTES", ring);
        let kernel = kernel.with("RESIDENT", resident).with("ROUTED", u8::from(routed.is_some()));
        match routed {
            Some((routing, stored_tiles)) => routing.specialise(kernel).with("STORED_TILES", stored_tiles),
            None => kernel.with("STORED_TILES", tiles),
        }
    }

    /// The kernel, and the most rows that it takes in one group.
    pub fn prefill_product(&self, formats: &[Format], tiles: usize, ending: Ending) -> (Kernel, usize) {
        const BARRIERS: usize = 256;
        let round = PREFILL_STRIPS * slot_bytes(formats);
        let bytes = |(rows, slab_slots, tile_slots): (usize, usize, usize)| {
            slab_slots * rows * 128 + tile_slots * round + BARRIERS
        };
        let choices = [
            (256, 4, 4),
            (256, 4, 3),
            (256, 4, 2),
            (128, 4, 3),
            (128, 4, 2),
            (128, 3, 2),
            (128, 2, 2),
            (64, 3, 2),
        ];
        // Without Hopper's instructions, 256 rows need more registers than there are.
        let usable = |&choice: &(usize, usize, usize)| {
            bytes(choice) <= self.shared_bytes && (self.hopper || choice.0 <= 128)
        };
        let choice @ (rows, slab_slots, tile_slots) = choices.into_iter().find(usable).unwrap_or((128, 2, 1));
        let kernel = product("prefill_product", if self.hopper { 384 } else { 288 }, formats, tiles, ending)
            .shared(bytes(choice));
        (
            kernel
                .with("SLOT_BYTES", slot_bytes(formats))
                .with("ROWS", rows)
                .with("SLAB_SLOTS", slab_slots)
                .with("TILE_SLOTS", tile_slots),
            rows,
        )
    }

    /// The rows in a group with which `shares` groups of strips are done soonest, and the blocks for that.
    pub fn prefill_groups(&self, shares: usize, rows: usize, most_rows: usize) -> (usize, usize) {
        let jobs = |size: usize| shares * rows.div_ceil(size);
        // Decoding the weights costs about as much as multiplying 48 rows.
        let time = |size: &usize| jobs(*size).div_ceil(self.processors) * (size + 48);
        let size = [MAX_PREFILL_ROWS, 128, 64]
            .into_iter()
            .filter(|&size| size <= most_rows)
            .min_by_key(time)
            .unwrap_or(most_rows);
        (size, jobs(size).min(self.processors))
    }

    /// The parts into which decode attention cuts a context.
    pub fn splits(&self, heads: Heads) -> usize {
        self.attention(heads, 0, 1.0, false).splits
    }

    pub fn attention(&self, heads: Heads, rope_pairs: usize, scale: f32, gated: bool) -> Attention {
        let row_bytes = 2 * heads.size.next_multiple_of(64);
        let page_bytes = 2 * PAGE_TOKENS * row_bytes;
        // Large heads need the registers of a whole processor.
        let most_blocks = if heads.size > 128 { 1 } else { 2 };
        let warps = if page_bytes + 128 * row_bytes <= self.shared_bytes { 8 } else { 4 };
        let prefill_shared = page_bytes + 16 * warps * row_bytes;
        let stages = if 2 * page_bytes + 16 * row_bytes <= self.shared_bytes { 2 } else { 1 };
        let partials = 16 * heads.group() * (heads.size + 2);
        let decode_shared = (stages * page_bytes).max(partials) + 16 * row_bytes;
        let resident = |shared| self.resident(shared).clamp(1, most_blocks);
        let splits = (resident(decode_shared) * self.processors / heads.kv).clamp(1, 64);
        let kernel = |name, threads| {
            let kernel =
                Kernel::new(name, threads).with("QUERY_HEADS", heads.queries).with("KV_HEADS", heads.kv);
            let (kernel, scale) = (kernel.with("GATED", gated), std::f64::consts::LOG2_E * f64::from(scale));
            kernel
                .with("HEAD_SIZE", heads.size)
                .with("ROPE_PAIRS", rope_pairs)
                .with("SPLITS", splits)
                .with("SCORE_SCALE", scale)
        };
        Attention {
            prefill_heads: kernel("prefill_heads", 256),
            prefill: kernel("prefill_attention", 32 * warps)
                .shared(prefill_shared)
                .with("WARPS", warps)
                .with("RESIDENT", if self.hopper { resident(prefill_shared) } else { 1 }),
            block_queries: 16 * warps,
            decode: kernel("decode_attention", 256)
                .shared(decode_shared)
                .with("STAGES", stages)
                .with("RESIDENT", resident(decode_shared)),
            merge: kernel("merge_splits", heads.size / 2),
            splits,
        }
    }
}
