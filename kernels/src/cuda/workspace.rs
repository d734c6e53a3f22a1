//! All the device memory that a program writes.

use tandem_step::{DECODE_ROWS, Fault, Limits, PAGE_TOKENS, Phase};

use super::arguments::{Entry, Operand, Slice};
use super::driver::{Address, Gpu};
use super::packing::TILE_COLUMNS;
use super::step;
use super::tiling::{MAX_PREFILL_ROWS, VOCABULARY_SLICES};
use super::weights::Weights;
use crate::{Attend, Error, Op, Program, Result};

/// The largest group of query heads: the rows of one matrix instruction.
const MAX_GROUP: usize = 16;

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

pub(super) struct Cache {
    pub tiles: Address,
    pub sums: Address,
    /// Its index in the ledger.
    pub entry: usize,
}

#[derive(Default)]
pub(super) struct Workspace {
    pub step: Address,
    pub buffers: Vec<Rows>,
    /// For each buffer that is normed, where its normed rows go.
    pub normed: Vec<Option<Operands>>,
    pub operands: Vec<Operands>,
    /// One for each attention operation.
    pub caches: Vec<Cache>,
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

impl Operands {
    fn new(gpu: &mut Gpu, rows: usize, width: usize) -> Result<Self> {
        let (rows, width) = (rows.next_multiple_of(MAX_PREFILL_ROWS), width.next_multiple_of(TILE_COLUMNS));
        let mut operand = |rows: usize, pitch: usize| gpu.zeroed(2 * rows * width).map(|values| Operand { values, pitch: pitch as u32, unused: 0 });
        Ok(Self { prefill: operand(rows, rows)?, decode: operand(DECODE_ROWS, width)? })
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
            buffers: program.buffers.iter().map(|&width| Rows::new(gpu, limits.rows, width)).collect::<Result<_>>()?,
            normed: vec![None; program.buffers.len()],
            operands: program.operands.iter().map(|&width| Operands::new(gpu, limits.rows, width)).collect::<Result<_>>()?,
            batons: gpu.zeroed(4 * 256)?,
            last_sampled: gpu.zeroed(4 * limits.slots)?,
            ..Self::default()
        };
        for op in &program.ops {
            if let Op::Project { input, .. } | Op::Gate { input, .. } | Op::Sample { input, .. } = op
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
        workspace.entries = gpu.upload(&weights.ledger.iter().map(|entry| entry.0).collect::<Vec<_>>())?;
        workspace.ledger = gpu.zeroed(4 * weights.ledger.len())?;
        Ok(workspace)
    }

    fn allocate_attention(&mut self, gpu: &mut Gpu, weights: &mut Weights, program: &Program, limits: Limits) -> Result<()> {
        let pairs = program.rope.frequencies.len();
        let (mut queries, mut partials) = (0, 0);
        for attend in program.attends() {
            let heads = attend.heads;
            if heads.group() > MAX_GROUP || !pairs.is_multiple_of(2) {
                return Err(Error::Unsupported(format!("attention with {} heads to a group and {pairs} rotary pairs", heads.group())));
            }
            let tiles = 2 * limits.pages * heads.kv;
            self.caches.push(Cache {
                tiles: gpu.zeroed(tiles * cache_tile_bytes(attend))?,
                sums: gpu.zeroed(4 * tiles * PAGE_TOKENS)?,
                entry: weights.open_entry(Entry::default(), Fault::Cache(attend.name.clone())),
            });
            queries = queries.max(heads.queries * heads.size.next_multiple_of(64));
            partials = partials.max(heads.queries * gpu.target.attention(heads, pairs).splits * (heads.size + 2));
        }
        self.frequencies = gpu.upload(&program.rope.frequencies)?;
        self.turns = gpu.zeroed(8 * limits.rows * pairs)?;
        self.queries = gpu.zeroed(2 * limits.rows * queries)?;
        self.partials = gpu.zeroed(4 * DECODE_ROWS * partials)?;
        Ok(())
    }
}
