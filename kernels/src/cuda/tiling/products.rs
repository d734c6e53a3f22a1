//! The constants of the kernels that read weights.

use tandem_model::Format;
use tandem_step::Phase;

use super::{BLOCK_OVERHEAD, Kernel, Target};
use crate::cuda::arguments::Ending;
use crate::cuda::packing::tile_bytes;

/// Strips in one job of the prefill matrix kernel.
pub const PREFILL_STRIPS: usize = 8;
pub const MAX_PREFILL_ROWS: usize = 256;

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

pub fn embed(format: Format, tiles: usize) -> Kernel {
    Kernel::new("embed", 512).with("FORMAT", format).with("TILES", tiles)
}

pub fn normalize(phase: Phase, tiles: usize) -> Kernel {
    let warps = tiles.min(if phase == Phase::Prefill { 8 } else { 16 });
    Kernel::new("normalize", 32 * warps)
        .with("PROMPT", phase == Phase::Prefill)
        .with("TILES", tiles)
        .with("WARPS", warps)
}

/// A decode product's share of a processor's shared memory, where two kernels are to be resident at once.
///
/// The device puts a block wherever most would fit, so a processor with room for two may get both while
/// another gets none, which nearly doubles the kernel's time. Two wide blocks never fit together, and a narrow
/// kernel only ever follows a wide one, beside which there is room for just one block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seat {
    Wide,
    Narrow,
}

/// What a decode product multiplies.
#[derive(Clone, Copy)]
pub struct Input {
    /// One of [`DECODE_SIZES`].
    pub rows: usize,
    /// The kernel norms its one row itself.
    pub norms: bool,
    /// For experts, with the tiles in one expert's strip.
    pub routed: Option<(Routing, usize)>,
}

/// How a row chooses its experts.
#[derive(Clone, Copy)]
pub struct Routing {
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
pub fn dispatch(routing: Routing, tiles: usize) -> [Kernel; 4] {
    let warps = tiles.min(8);
    let kernels =
        [("route", 256), ("group_entries", 32), ("gather_rows", 32 * warps), ("combine_experts", 256)];
    kernels.map(|(name, threads)| {
        routing.specialise(Kernel::new(name, threads)).with("TILES", tiles).with("WARPS", warps)
    })
}

impl Target {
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
}
