//! All the device memory that a program writes.

mod activations;

pub(super) use activations::{ExpertScratch, Operands, Rows};
use tandem_model::Delta;
use tandem_step::{DECODE_ROWS, Fault, Limits, PAGE_TOKENS};

use super::arguments::{Entry, Slice};
use super::driver::{Address, Gpu};
use super::ledger::Ledger;
use super::step;
use super::tiling::{
    DELTA_CHUNK, KEY_CHUNK_BYTES, STATE_BYTES, VALUE_CHUNK_BYTES, VOCABULARY_SLICES, cache_tile_bytes,
};
use super::weights::Weights;
use crate::{Error, Mixture, Op, Program, Recur, Result};

/// The largest group of query heads: the rows of one matrix instruction.
const MAX_GROUP: usize = 16;
/// Value heads to a key head: as many as one block has registers for.
const MAX_REPEATS: usize = 8;

/// What a mixer keeps from step to step.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept {
    pub values: Address,
    /// Null if they are among the values.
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
    /// By operation.
    pub kept: Vec<Kept>,
    /// The first slot's states, of all layers, and how many heads that is.
    pub states: Address,
    pub slot_states: usize,
    pub key_chunks: Address,
    pub value_chunks: Address,
    pub delta_results: Address,
    pub experts: ExpertScratch,
    pub frequencies: Address,
    pub turns: Address,
    pub queries: Address,
    pub partials: Address,
    /// This rank's.
    pub own_logits: Rows,
    /// The whole vocabulary's, if this rank draws.
    pub logits: Rows,
    pub steered: Address,
    pub slices: Address,
    pub candidates: Address,
    pub last_sampled: Address,
    pub batons: Address,
    pub ledger: Ledger,
}

impl Workspace {
    pub fn new(
        gpu: &mut Gpu,
        weights: &mut Weights,
        program: &Program,
        limits: Limits,
        rank: usize,
    ) -> Result<Self> {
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
            kept: vec![Kept::default(); program.ops.len()],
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
                workspace.own_logits = Rows::new(gpu, DECODE_ROWS, weights.matrices[matrix.0].rows)?;
                if rank == 0 {
                    workspace.allocate_draws(gpu, &program.vocabulary_shares)?;
                }
            }
        }
        workspace.allocate_attention(gpu, weights, program, limits)?;
        workspace.allocate_delta(gpu, weights, program, limits)?;
        workspace.experts = ExpertScratch::new(gpu, weights, program, limits)?;
        workspace.ledger = Ledger::new(gpu, weights, program)?;
        Ok(workspace)
    }

    fn allocate_draws(&mut self, gpu: &mut Gpu, shares: &[usize]) -> Result<()> {
        self.logits = if shares.is_empty() {
            self.own_logits
        } else {
            Rows::new(gpu, DECODE_ROWS, shares.iter().sum())?
        };
        self.steered = gpu.zeroed(4 * DECODE_ROWS * self.logits.pitch)?;
        self.slices = gpu.zeroed(DECODE_ROWS * VOCABULARY_SLICES * size_of::<Slice>())?;
        self.candidates = gpu.zeroed(8 * DECODE_ROWS * self.logits.pitch)?;
        Ok(())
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
        for (op, kept) in program.ops.iter().zip(&mut self.kept) {
            let Op::Attend(attend) = op else { continue };
            let heads = attend.heads;
            if heads.group() > MAX_GROUP || !pairs.is_multiple_of(2) {
                return Err(Error::Unsupported(format!(
                    "attention with {} heads to a group and {pairs} rotary pairs",
                    heads.group()
                )));
            }
            let tiles = 2 * limits.pages * heads.kv;
            *kept = Kept {
                values: gpu.zeroed(tiles * cache_tile_bytes(heads, attend.kv))?,
                sums: gpu.zeroed(4 * tiles * PAGE_TOKENS)?,
                entry: weights.open_entry(Entry::default(), Fault::Cache(attend.name.clone())),
            };
            queries = queries.max(heads.queries * heads.size.next_multiple_of(64));
            partials = partials.max(
                heads.queries
                    * gpu.target.splits(heads).max(gpu.target.plain_splits(heads))
                    * (heads.size + 2),
            );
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
        let heads = |op: &Op| if let Op::Recur(recur) = op { recur.heads.value_heads } else { 0 };
        self.slot_states = program.ops.iter().map(heads).sum();
        self.states = gpu.zeroed((limits.slots + limits.snapshots) * self.slot_states * STATE_BYTES)?;
        let mut values = self.states;
        for (op, kept) in program.ops.iter().zip(&mut self.kept) {
            let Op::Recur(Recur { name, heads, .. }) = op else { continue };
            if heads.value_heads > MAX_REPEATS * heads.key_heads {
                return Err(Error::Unsupported(format!(
                    "DeltaNet with over {MAX_REPEATS} value heads to a key head"
                )));
            }
            let entry = weights.open_entry(Entry::default(), Fault::State(name.clone()));
            *kept = Kept { values, sums: 0, entry };
            values += (heads.value_heads * STATE_BYTES) as Address;
            (key_heads, value_heads) = (key_heads.max(heads.key_heads), value_heads.max(heads.value_heads));
        }
        let chunks = limits.rows / DELTA_CHUNK + DECODE_ROWS;
        self.key_chunks = gpu.zeroed(chunks * key_heads * KEY_CHUNK_BYTES)?;
        self.value_chunks = gpu.zeroed(chunks * value_heads * VALUE_CHUNK_BYTES)?;
        self.delta_results = gpu.zeroed(4 * limits.rows * value_heads * Delta::HEAD_DIM)?;
        Ok(())
    }
}
