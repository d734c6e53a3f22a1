//! All that a prepared program writes: its buffers, caches and states, and what its kernels work in.

use tandem_step::{DECODE_ROWS, Limits};

use super::Weights;
use super::attention::Attention;
use super::cache::Cache;
use super::experts::Experts;
use super::memory::{Arena, Region};
use super::recurrence::{self, Recurrence};
use super::state::State;
use crate::{Op, Program, Result};

pub struct Scratch {
    pub buffers: Vec<Region<f32>>,
    pub operands: Vec<Region<f32>>,
    /// One for each attention operation.
    pub caches: Vec<Cache>,
    /// One for each DeltaNet operation.
    pub states: Vec<State>,
    /// This rank's, for each draw.
    pub logits: Region<f32>,
    /// All ranks', if they share the head.
    pub gathered: Region<f32>,
    /// The result of the last [`Op::Sum`].
    pub last_sum: Region<f32>,
    pub last_sampled: Region<u32>,
    pub attention: Attention,
    pub recurrence: Recurrence,
    pub experts: Experts,
}

impl Scratch {
    pub fn new(
        program: &Program,
        limits: Limits,
        weights: &Weights,
        arena: &mut Arena,
        threads: usize,
    ) -> Result<Self> {
        let mut rows_of = |widths: &[usize]| -> Result<Vec<_>> {
            widths.iter().map(|&width| arena.touched(&[limits.rows, width])).collect()
        };
        let (mut vocab, mut summed, draws) = (0, 0, limits.rows.min(DECODE_ROWS));
        for op in &program.ops {
            match op {
                Op::Sample { matrix, .. } => vocab = weights.matrices[matrix.0].outputs,
                Op::Sum { residual, .. } => summed = program.buffers[residual.0],
                _ => (),
            }
        }
        Ok(Self {
            buffers: rows_of(&program.buffers)?,
            operands: rows_of(&program.operands)?,
            logits: arena.touched(&[draws, vocab])?,
            gathered: arena.touched(&[draws, program.vocabulary_shares.iter().sum()])?,
            last_sum: arena.touched(&[limits.rows, summed])?,
            last_sampled: arena.touched(&[limits.slots])?,
            recurrence: Recurrence::new(arena, program, limits)?,
            experts: Experts::new(arena, program, weights, limits.rows)?,
            states: recurrence::shapes(program)
                .map(|heads| State::new(arena, heads, limits.slots.saturating_add(limits.snapshots)))
                .collect::<Result<_>>()?,
            attention: Attention::new(arena, program, limits.rows, threads)?,
            caches: program
                .attends()
                .map(|attend| Cache::new(arena, attend, limits.pages))
                .collect::<Result<_>>()?,
        })
    }
}
