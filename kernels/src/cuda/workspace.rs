//! All the device memory that a program writes.

use tandem_model::Delta;
use tandem_step::{DECODE_ROWS, Fault, Limits, PAGE_TOKENS, Phase};

use super::arguments::{Dispatch, Entry, Group, Operand, Placed, Slice};
use super::driver::{Address, Gpu};
use super::packing::TILE_COLUMNS;
use super::step;
use super::tiling::{
    DELTA_CHUNK, KEY_CHUNK_BYTES, MAX_PREFILL_ROWS, STATE_BYTES, VALUE_CHUNK_BYTES, VOCABULARY_SLICES,
};
use super::weights::Weights;
use crate::{Attend, Error, ExpertSet, Mixture, Op, Program, Recur, Result};

/// The largest group of query heads: the rows of one matrix instruction.
const MAX_GROUP: usize = 16;
/// Value heads to a key head: as many as one block has registers for.
const MAX_REPEATS: usize = 8;

/// Rows of f32, padded to whole tiles.
#[derive(Clone, Copy, Default)]
pub(super) struct Rows {
    pub values: Address,
    pub width: usize,
    pub pitch: usize,
}

/// One operand in both of its layouts.
#[derive(Clone, Copy, Default)]
pub(super) struct Operands {
    prefill: Operand,
    decode: Operand,
}

/// What a mixer keeps from step to step.
pub(super) struct Kept {
    pub values: Address,
    /// Null if they are among the values.
    pub sums: Address,
    /// Its index in the ledger.
    pub entry: usize,
}

/// Scratch that is large enough for each of the program's mixtures.
#[derive(Default)]
pub(super) struct ExpertScratch {
    pub logits: Rows,
    /// For each set: the results of gate and up, a row's choices side by side.
    pub decode_hidden: [Operand; 2],
    /// The same by entry.
    pub prefill_hidden: Operand,
    /// With the addresses that do not depend on the mixture.
    pub dispatch: Dispatch,
}

#[derive(Default)]
pub(super) struct Workspace {
    pub step: Address,
    pub buffers: Vec<Rows>,
    /// For each buffer that is normed, where its normed rows go.
    pub normed: Vec<Option<Operands>>,
    pub operands: Vec<Operands>,
    /// One for each attention operation.
    pub caches: Vec<Kept>,
    /// One for each DeltaNet operation.
    pub states: Vec<Kept>,
    pub key_chunks: Address,
    pub value_chunks: Address,
    pub delta_results: Address,
    pub experts: ExpertScratch,
    pub frequencies: Address,
    pub turns: Address,
    pub queries: Address,
    pub partials: Address,
    pub logits: Rows,
    pub slices: Address,
    pub candidates: Address,
    pub last_sampled: Address,
    pub batons: Address,
    pub entries: Address,
    pub ledger: Address,
}

impl Rows {
    fn new(gpu: &mut Gpu, rows: usize, width: usize) -> Result<Self> {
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
    fn new(gpu: &mut Gpu, rows: usize, width: usize) -> Result<Self> {
        Ok(Self {
            prefill: operand(gpu, Phase::Prefill, rows, width)?,
            decode: operand(gpu, Phase::Decode, rows, width)?,
        })
    }

    pub fn of(&self, phase: Phase) -> Operand {
        if phase == Phase::Prefill { self.prefill } else { self.decode }
    }
}

/// The bytes of one page's keys, or values, for one head.
pub(super) fn cache_tile_bytes(attend: &Attend) -> usize {
    2 * PAGE_TOKENS * attend.heads.size.next_multiple_of(64)
}

impl Workspace {
    pub fn new(gpu: &mut Gpu, weights: &mut Weights, program: &Program, limits: Limits) -> Result<Self> {
        let mut workspace = Self {
            step: gpu.zeroed(4 * step::most_words(limits))?,
            buffers: program
                .buffers
                .iter()
                .map(|&width| Rows::new(gpu, limits.rows, width))
                .collect::<Result<_>>()?,
            normed: vec![None; program.buffers.len()],
            operands: program
                .operands
                .iter()
                .map(|&width| Operands::new(gpu, limits.rows, width))
                .collect::<Result<_>>()?,
            batons: gpu.zeroed(4 * 256)?,
            last_sampled: gpu.zeroed(4 * limits.slots)?,
            ..Self::default()
        };
        for op in &program.ops {
            if let Op::Project { input, .. }
            | Op::Gate { input, .. }
            | Op::Sample { input, .. }
            | Op::Mixture(Mixture { residual: input, .. }) = op
                && workspace.normed[input.0].is_none()
            {
                workspace.normed[input.0] = Some(Operands::new(gpu, limits.rows, program.buffers[input.0])?);
            }
            if let Op::Sample { matrix, .. } = op {
                workspace.logits = Rows::new(gpu, DECODE_ROWS, weights.matrices[matrix.0].rows)?;
                workspace.slices = gpu.zeroed(DECODE_ROWS * VOCABULARY_SLICES * size_of::<Slice>())?;
                workspace.candidates = gpu.zeroed(8 * DECODE_ROWS * workspace.logits.pitch)?;
            }
        }
        workspace.allocate_attention(gpu, weights, program, limits)?;
        workspace.allocate_delta(gpu, weights, program, limits)?;
        workspace.experts = ExpertScratch::new(gpu, weights, program, limits)?;
        workspace.entries = gpu.upload(&weights.ledger.iter().map(|entry| entry.0).collect::<Vec<_>>())?;
        workspace.ledger = gpu.zeroed(4 * weights.ledger.len())?;
        Ok(workspace)
    }

    fn allocate_attention(
        &mut self,
        gpu: &mut Gpu,
        weights: &mut Weights,
        program: &Program,
        limits: Limits,
    ) -> Result<()> {
        let pairs = program.rope.frequencies.len();
        let (mut queries, mut partials) = (0, 0);
        for attend in program.attends() {
            let heads = attend.heads;
            if heads.group() > MAX_GROUP || !pairs.is_multiple_of(2) {
                return Err(Error::Unsupported(format!(
                    "attention with {} heads to a group and {pairs} rotary pairs",
                    heads.group()
                )));
            }
            let tiles = 2 * limits.pages * heads.kv;
            self.caches.push(Kept {
                values: gpu.zeroed(tiles * cache_tile_bytes(attend))?,
                sums: gpu.zeroed(4 * tiles * PAGE_TOKENS)?,
                entry: weights.open_entry(Entry::default(), Fault::Cache(attend.name.clone())),
            });
            queries = queries.max(heads.queries * heads.size.next_multiple_of(64));
            partials = partials.max(heads.queries * gpu.target.splits(heads) * (heads.size + 2));
        }
        self.frequencies = gpu.upload(&program.rope.frequencies)?;
        self.turns = gpu.zeroed(8 * limits.rows * pairs)?;
        self.queries = gpu.zeroed(2 * limits.rows * queries)?;
        self.partials = gpu.zeroed(4 * DECODE_ROWS * partials)?;
        Ok(())
    }

    fn allocate_delta(
        &mut self,
        gpu: &mut Gpu,
        weights: &mut Weights,
        program: &Program,
        limits: Limits,
    ) -> Result<()> {
        let (mut key_heads, mut value_heads) = (0, 0);
        for op in &program.ops {
            let Op::Recur(Recur { name, heads, .. }) = op else { continue };
            if heads.value_heads > MAX_REPEATS * heads.key_heads {
                return Err(Error::Unsupported(format!(
                    "DeltaNet with over {MAX_REPEATS} value heads to a key head"
                )));
            }
            let entry = weights.open_entry(Entry::default(), Fault::State(name.clone()));
            self.states.push(Kept {
                values: gpu.zeroed(limits.slots * heads.value_heads * STATE_BYTES)?,
                sums: 0,
                entry,
            });
            (key_heads, value_heads) = (key_heads.max(heads.key_heads), value_heads.max(heads.value_heads));
        }
        let chunks = limits.rows / DELTA_CHUNK + DECODE_ROWS;
        self.key_chunks = gpu.zeroed(chunks * key_heads * KEY_CHUNK_BYTES)?;
        self.value_chunks = gpu.zeroed(chunks * value_heads * VALUE_CHUNK_BYTES)?;
        self.delta_results = gpu.zeroed(4 * limits.rows * value_heads * Delta::HEAD_DIM)?;
        Ok(())
    }
}

impl ExpertScratch {
    fn new(gpu: &mut Gpu, weights: &Weights, program: &Program, limits: Limits) -> Result<Self> {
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
        let most_groups = choices / 64 + experts;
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
