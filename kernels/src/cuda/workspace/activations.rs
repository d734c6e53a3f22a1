//! The rows that pass from one kernel to the next.

use tandem_step::{DECODE_ROWS, Limits, Phase};

use crate::cuda::arguments::{Dispatch, Group, Operand, Placed};
use crate::cuda::driver::{Address, Gpu};
use crate::cuda::packing::TILE_COLUMNS;
use crate::cuda::tiling::{MAX_PREFILL_ROWS, MIN_PREFILL_ROWS};
use crate::cuda::weights::Weights;
use crate::{ExpertSet, Mixture, Op, Program, Result};

/// Rows of f32, padded to whole tiles.
#[derive(Clone, Copy, Default)]
pub struct Rows {
    pub values: Address,
    pub width: usize,
    pub pitch: usize,
}

/// One operand in both of its layouts.
#[derive(Clone, Copy, Default)]
pub struct Operands {
    prefill: Operand,
    decode: Operand,
}

/// Scratch that is large enough for each of the program's mixtures.
#[derive(Default)]
pub struct ExpertScratch {
    pub logits: Rows,
    /// For each set: the results of gate and up, a row's choices side by side.
    pub decode_hidden: [Operand; 2],
    /// The same by entry.
    pub prefill_hidden: Operand,
    /// With the addresses that do not depend on the mixture.
    pub dispatch: Dispatch,
}

impl Rows {
    pub(in crate::cuda) fn new(gpu: &mut Gpu, rows: usize, width: usize) -> Result<Self> {
        let pitch = width.next_multiple_of(TILE_COLUMNS);
        Ok(Self { values: gpu.zeroed(4 * rows * pitch)?, width, pitch })
    }
}

fn operand(gpu: &mut Gpu, phase: Phase, rows: usize, width: usize) -> Result<Operand> {
    let width = width.next_multiple_of(TILE_COLUMNS);
    let (rows, pitch) = match phase {
        Phase::Prefill => [rows.next_multiple_of(MAX_PREFILL_ROWS); 2].into(),
        Phase::Decode => (DECODE_ROWS, width),
    };
    Ok(Operand { values: gpu.zeroed(2 * rows * width)?, pitch: pitch as u32, unused: 0 })
}

impl Operands {
    pub(in crate::cuda) fn new(gpu: &mut Gpu, rows: usize, width: usize) -> Result<Self> {
        Ok(Self {
            prefill: operand(gpu, Phase::Prefill, rows, width)?,
            decode: operand(gpu, Phase::Decode, rows, width)?,
        })
    }

    pub fn of(&self, phase: Phase) -> Operand {
        if phase == Phase::Prefill { self.prefill } else { self.decode }
    }
}

impl ExpertScratch {
    pub(in crate::cuda) fn new(
        gpu: &mut Gpu,
        weights: &Weights,
        program: &Program,
        limits: Limits,
    ) -> Result<Self> {
        let mixtures = || {
            program
                .ops
                .iter()
                .filter_map(|op| if let Op::Mixture(mixture) = op { Some(mixture) } else { None })
        };
        let most = |size: &dyn Fn(&Mixture) -> usize| mixtures().map(size).max().unwrap_or(0);
        let width = |set: &ExpertSet| weights.matrices[set.down.0].tiles * TILE_COLUMNS;
        let (experts, choices) = (most(&|mixture| mixture.count + 1), limits.rows * most(&Mixture::choices));
        let hidden = most(&|mixture| program.buffers[mixture.residual.0]);
        // Each expert's entries are padded to 8, and the last group is read whole.
        let entries = choices + 8 * experts + MAX_PREFILL_ROWS;
        let most_groups = choices / MIN_PREFILL_ROWS + experts;
        let [first, second] = [0, 1].map(|index| {
            operand(
                gpu,
                Phase::Decode,
                0,
                most(&|mixture| mixture.sets.get(index).map_or(0, |set| set.choices.len() * width(set))),
            )
        });
        Ok(Self {
            logits: Rows::new(gpu, limits.rows, most(&|mixture| weights.matrices[mixture.router.0].rows))?,
            decode_hidden: [first?, second?],
            prefill_hidden: operand(
                gpu,
                Phase::Prefill,
                entries,
                most(&|mixture| mixture.sets.iter().map(width).max().unwrap_or(0)),
            )?,
            dispatch: Dispatch {
                gathered: operand(gpu, Phase::Prefill, entries, hidden)?,
                placed: gpu.zeroed(choices * size_of::<Placed>())?,
                counts: gpu.zeroed(4 * experts)?,
                starts: gpu.zeroed(4 * experts)?,
                groups: gpu.zeroed(2 * most_groups * size_of::<Group>())?,
                group_counts: gpu.zeroed(2 * 4)?,
                results: Rows::new(gpu, entries, hidden)?.values,
                most_groups: most_groups as u32,
                ..Dispatch::default()
            },
        })
    }
}
