//! The constants of the kernels that read weights.

use std::ops::Range;

use tandem_model::Format;
use tandem_model::lookup::Book;
use tandem_step::{DECODE_ROWS, Phase};

use super::{BLOCK_OVERHEAD, Kernel, Target};
use crate::cuda::arguments::Ending;
use crate::cuda::packing::{TILE_COLUMNS, tile_bytes};

/// The sizes of the prefill kernels' groups of rows.
pub const MIN_PREFILL_ROWS: usize = 16;
pub const MAX_PREFILL_ROWS: usize = 256;

/// What every matrix kernel is specialised to.
#[derive(Clone)]
pub struct Form {
    /// Of each segment.
    pub formats: Vec<Format>,
    /// In one stored strip.
    pub tiles: usize,
    pub ending: Ending,
    /// The outputs of a gated matrix, or of each of its experts.
    pub gated_width: usize,
    /// For the experts that generated rows choose.
    pub chosen: Option<Chosen>,
}

/// One set of experts.
#[derive(Clone)]
pub struct Chosen {
    pub routing: Routing,
    /// Which of a row's choices fall in it.
    pub choices: Range<usize>,
    pub first_expert: usize,
    pub expert_strips: usize,
}

impl Form {
    /// The experts of a down projection.
    fn side_by_side(&self) -> Option<&Chosen> {
        self.chosen.as_ref().filter(|_| self.ending == Ending::Accumulate)
    }

    /// The tiles that one row is multiplied by.
    fn row_tiles(&self) -> usize {
        self.tiles * self.side_by_side().map_or(1, |chosen| chosen.choices.len())
    }

    /// Whether rows can be multiplied together. The order of a row's sums must not depend on the others' choices.
    fn gangs(&self, warps: usize) -> bool {
        self.side_by_side().is_none() || self.tiles.is_multiple_of(warps)
    }

    fn slot_bytes(&self) -> usize {
        self.formats.iter().map(|&format| tile_bytes(format)).max().expect("a matrix has a segment")
    }

    /// The words of the largest codebook.
    fn book_room(&self) -> usize {
        let words = |&format| Book::of(format).map(|book| 256 << book.high_bits());
        self.formats.iter().filter_map(words).max().unwrap_or(1)
    }

    fn kernel(&self, name: &'static str, threads: usize) -> Kernel {
        let kernel = Kernel::new(name, threads)
            .with("SEGMENTS", self.formats.len())
            .with("TILES", self.row_tiles())
            .with("STORED_TILES", self.tiles)
            .with("ENDING", format!("Ending({})", self.ending as u32))
            .with("RAGGED", if self.gated_width.is_multiple_of(TILE_COLUMNS) { 0 } else { self.gated_width })
            .with("ROUTED", u8::from(self.chosen.is_some()));
        let names = self.formats.iter().zip(["FORMAT_0", "FORMAT_1", "FORMAT_2", "FORMAT_3"]);
        let kernel = names.fold(kernel, |kernel, (format, name)| kernel.with(name, format));
        let Some(Chosen { routing, choices, first_expert, expert_strips }) = &self.chosen else {
            return kernel;
        };
        let kernel =
            routing.specialise(kernel).with("FIRST_CHOICE", choices.start).with("TAKEN", choices.len());
        kernel.with("FIRST_EXPERT", first_expert).with("EXPERT_STRIPS", expert_strips)
    }

    /// Two rounds of the first and largest segment, and one of any.
    fn least_ring(&self, warps: usize) -> usize {
        warps * self.slot_bytes().max(2 * tile_bytes(self.formats[0]))
    }

    /// All of `decode_product`'s `Shared` but the ring.
    fn row_bytes(&self, warps: usize) -> usize {
        516 * self.row_tiles() + 1028 * warps + 4 * self.book_room() + 412
    }
}

/// Where decoding a tile takes longer than reading it, more warps hide more of each other's waits. They also
/// have fewer registers each, and make a round of tiles larger.
fn most_warps(format: Format) -> usize {
    use Format::*;
    match format {
        IQ2_XXS | IQ2_XS | IQ2_S | Q2_K => 16,
        IQ3_XXS | IQ3_S | Q3_K | IQ4_NL | IQ4_XS | MXFP4 | NVFP4 => 12,
        _ => 8,
    }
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
    fn room(&self, seat: Seat) -> usize {
        match (self.dependent_launch, seat) {
            (true, Seat::Narrow) => (self.shared_bytes - 3 * BLOCK_OVERHEAD) / 2,
            (true, Seat::Wide) => (self.shared_bytes + BLOCK_OVERHEAD) / 2,
            (false, _) => self.shared_bytes,
        }
    }

    /// The strips in a gang, and all of `gang_product`'s `Shared` but the rings.
    fn gang(&self, form: &Form, warps: usize, rows: usize) -> (usize, usize) {
        let (sums, strip) =
            (if self.shared_bytes >= 160 << 10 { 64 << 10 } else { 32 << 10 }, 64 * warps * rows);
        let experts = form.chosen.as_ref().map_or(0, |chosen| rows * chosen.choices.len() * (rows + 8) + 132);
        (sums / strip, sums + 4 * warps + 4 * form.book_room() + experts + 32)
    }

    /// This fixes the order of summation, so it may depend on neither the rows nor the seat.
    fn decode_warps(&self, form: &Form) -> usize {
        let fitting = |room| {
            [16, 12, 8, 6, 4].into_iter().find(|&warps| {
                warps <= most_warps(form.formats[0])
                    && (warps <= 8 || form.gangs(warps))
                    && form.least_ring(warps) + form.row_bytes(warps) <= room
                    && warps * form.slot_bytes() + self.gang(form, warps, DECODE_ROWS).1 <= self.shared_bytes
            })
        };
        fitting(self.room(Seat::Narrow)).or(fitting(self.shared_bytes)).unwrap_or(2)
    }

    /// The kernel for one row, which it `norms` or not. With experts, each of up to `rows` rows has blocks of its own.
    pub fn decode_product(&self, form: &Form, rows: usize, norms: bool, seat: Seat) -> Kernel {
        let warps = self.decode_warps(form);
        let ring =
            self.room(seat).saturating_sub(form.row_bytes(warps)).max(form.least_ring(warps)) / 16 * 16;
        // It bounds the registers. Three blocks of 8 warps leave enough for a mixer's block beside this one.
        let resident = if self.dependent_launch { 2 + usize::from(warps <= 8) } else { 1 };
        let kernel = form.kernel("decode_product", 32 * (warps + 1)).shared(ring + form.row_bytes(warps));
        let kernel = kernel.with("SEVERAL", rows > 1).with("WARPS", warps).with("NORMS", norms);
        kernel.with("RING_BYTES", ring).with("RESIDENT", resident).with("BOOK_ROOM", form.book_room())
    }

    /// The kernel for several rows, if they can be multiplied together.
    pub fn gang_product(&self, form: &Form, rows: usize) -> Option<Kernel> {
        let warps = self.decode_warps(form);
        let (gang, rest) = self.gang(form, warps, rows);
        // A wide seat at least, so that no processor gets two blocks.
        let ring = self.room(Seat::Wide).saturating_sub(rest).max(form.least_ring(warps) * 3 / 2);
        let ring = ring.min(self.shared_bytes - rest) / 16 * 16;
        let kernel = form.kernel("gang_product", 32 * warps).shared(ring + rest);
        let kernel = kernel.with("ROWS", rows).with("WARPS", warps).with("GANG", gang);
        let kernel = kernel.with("RING_BYTES", ring).with("BOOK_ROOM", form.book_room());
        // The rows' values that are on their way need room in the cache, which takes what shared memory leaves.
        let carveout = (100 * (ring + rest + BLOCK_OVERHEAD)).div_ceil(self.shared_bytes + BLOCK_OVERHEAD);
        form.gangs(warps).then_some(Kernel { carveout, ..kernel })
    }

    /// The strips in one job of the prefill and portable kernels.
    pub fn job_strips(&self) -> usize {
        if self.portable { 4 } else { 8 }
    }

    /// The kernel, and the rows that it takes in one group. With experts in decode, each row is a group.
    pub fn portable_product(&self, form: &Form, phase: Phase, rows: usize) -> (Kernel, usize) {
        let (rows, experts) = match form.chosen {
            Some(_) => (1, 128),
            None => (if rows == 1 { 1 } else { MIN_PREFILL_ROWS }, 0),
        };
        let kernel = form.kernel("portable_product", 32 * self.job_strips()).with("WARPS", self.job_strips());
        let kernel = kernel.with("PROMPT", phase == Phase::Prefill).with("SLOT_BYTES", form.slot_bytes());
        let bytes = rows * 4 * TILE_COLUMNS + self.job_strips() * form.slot_bytes() + experts;
        (kernel.with("ROWS", rows).shared(bytes), rows)
    }

    /// The kernel, and the most rows that it takes in one group.
    pub fn prefill_product(&self, form: &Form) -> (Kernel, usize) {
        const BARRIERS: usize = 256;
        if self.portable {
            return self.portable_product(form, Phase::Prefill, MIN_PREFILL_ROWS);
        }
        let round = self.job_strips() * form.slot_bytes();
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
        let kernel = form
            .kernel("prefill_product", if self.hopper { 384 } else { 288 })
            .with("WARPS", self.job_strips())
            .shared(bytes(choice));
        (
            kernel
                .with("SLOT_BYTES", form.slot_bytes())
                .with("ROWS", rows)
                .with("SLAB_SLOTS", slab_slots)
                .with("TILE_SLOTS", tile_slots),
            rows,
        )
    }

    /// The rows in a group with which `shares` groups of strips are done soonest, and the blocks for that.
    pub fn prefill_groups(&self, shares: usize, rows: usize, most_rows: usize) -> (usize, usize) {
        let jobs = |size: usize| shares * rows.div_ceil(size);
        if self.portable {
            return (most_rows, jobs(most_rows));
        }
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
