//! A prepared program: its buffers, and the walk through its operations.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tandem_step::{DECODE_ROWS, Fault, LAST_SAMPLED, Limits, Phase};

use super::Weights;
use super::activations::{Input, Scaling};
use super::attention::{Attention, Request};
use super::cache::Cache;
use super::linear::{Finish, Linear};
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::{Simd, enter};
use crate::batch::{Draw, Row};
use crate::checksum::checksum;
use crate::{Batch, Matrix, Norm, Op, Output, Program, Result, Vector};

pub struct Pass {
    pub program: Program,
    /// One for each attention operation.
    pub caches: Vec<Cache>,
    buffers: Vec<Region<f32>>,
    operands: Vec<Region<f32>>,
    logits: Region<f32>,
    last_sampled: Region<u32>,
    linear: Linear,
    attention: Attention,
}

/// One batch on its way through the program.
struct Walk<'a, S> {
    simd: S,
    pool: &'a mut Pool,
    weights: &'a Weights,
    linear: &'a mut Linear,
    phase: Phase,
    rows: &'a [Row<'a>],
    output: Output,
}

impl Pass {
    pub fn new(
        program: Program,
        limits: Limits,
        weights: &Weights,
        arena: &mut Arena,
        threads: usize,
    ) -> Result<Self> {
        let mut rows_of = |widths: &[usize]| -> Result<Vec<_>> {
            widths.iter().map(|&width| arena.touched(&[limits.rows, width])).collect()
        };
        let vocab =
            |op: &Op| if let Op::Sample { matrix, .. } = op { weights.matrices[matrix.0].outputs } else { 0 };
        let columns = weights.matrices.iter().map(|matrix| matrix.columns).max().unwrap_or(0);
        Ok(Self {
            buffers: rows_of(&program.buffers)?,
            operands: rows_of(&program.operands)?,
            logits: arena
                .touched(&[limits.rows.min(DECODE_ROWS), program.ops.iter().map(vocab).max().unwrap_or(0)])?,
            last_sampled: arena.touched(&[limits.slots])?,
            linear: Linear::new(arena, limits.rows, columns, threads)?,
            attention: Attention::new(arena, &program, limits.rows, threads)?,
            caches: program
                .attends()
                .map(|attend| Cache::new(arena, attend.heads, limits.pages))
                .collect::<Result<_>>()?,
            program,
        })
    }

    pub fn run<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        weights: &Weights,
        batch: &Batch,
        input: &[f32],
    ) -> Output {
        let Self { program, caches, buffers, operands, logits, last_sampled, linear, attention } = self;
        let (rows, phase): (Vec<_>, _) = (batch.rows().collect(), batch.phase());
        if let Some(buffer) = program.input {
            buffers[buffer.0][..input.len()].copy_from_slice(input);
        }
        attention.begin(pool, &program.rope, &rows);
        let mut walk = Walk { simd, pool, weights, linear, phase, rows: &rows, output: Output::default() };
        let mut caches = caches.iter_mut();
        for op in &program.ops {
            match *op {
                Op::Recur(_) | Op::Mixture(_) => unimplemented!(),
                Op::Embed { table, output, .. } => walk.embed(table, last_sampled, &mut buffers[output.0]),
                Op::Project { input, norm, matrix, bias, output } => {
                    walk.stage(&buffers[input.0], Some(norm), matrix, None);
                    let bias = bias.map(|bias| walk.vector(bias));
                    walk.multiply(matrix, Finish::Store { bias }, &mut buffers[output.0]);
                }
                Op::Gate { input, norm, matrix, output } => {
                    walk.stage(&buffers[input.0], Some(norm), matrix, None);
                    walk.multiply(matrix, Finish::Gate, &mut operands[output.0]);
                }
                Op::Attend(ref attend) => {
                    let norms = attend.norms.map(|norms| norms.map(|norm| walk.scaling(norm)));
                    let request = Request {
                        phase,
                        rows: &rows,
                        heads: attend.heads,
                        norms,
                        qkv: &buffers[attend.qkv.0],
                    };
                    let cache = caches.next().expect("each attention operation has a cache");
                    if !attention.run(simd, walk.pool, &request, cache, &mut operands[attend.output.0]) {
                        walk.report(Fault::Cache(attend.name.clone()));
                    }
                }
                Op::Accumulate { input, matrix, residual } => {
                    walk.stage(&operands[input.0], None, matrix, None);
                    walk.multiply(matrix, Finish::Add, &mut buffers[residual.0]);
                }
                Op::Sample { input, norm, matrix } => {
                    let draws: Vec<_> = batch.draws().collect();
                    if !draws.is_empty() {
                        walk.stage(&buffers[input.0], Some(norm), matrix, Some(&draws));
                        walk.multiply(matrix, Finish::Store { bias: None }, logits);
                        walk.sample(&draws, logits, weights.matrices[matrix.0].outputs, last_sampled);
                    }
                }
            }
        }
        if let Some(buffer) = program.output {
            walk.output.rows = buffers[buffer.0][..rows.len() * program.buffers[buffer.0]].to_vec();
        }
        walk.output
    }
}

impl<'a, S: Simd> Walk<'a, S> {
    fn report(&mut self, fault: Fault) {
        if !self.output.faults.contains(&fault) {
            self.output.faults.push(fault);
        }
    }

    fn vector(&mut self, vector: Vector) -> &'a [f32] {
        let vector = &self.weights.vectors[vector.0];
        if enter!(self.simd, checksum(&vector.values)) != vector.sum {
            self.report(Fault::Weights(vector.name.clone()));
        }
        &vector.values
    }

    fn scaling(&mut self, norm: Norm) -> Scaling<'a> {
        Scaling { weights: self.vector(norm.weight), epsilon: norm.epsilon }
    }

    fn embed(&mut self, table: Matrix, last_sampled: &[u32], output: &mut Region<f32>) {
        let (simd, rows, table) = (self.simd, self.rows, &self.weights.matrices[table.0]);
        let intact = AtomicBool::new(true);
        self.pool.run(rows.len(), &|tasks, _| {
            for index in tasks {
                let Row { token, sequence, .. } = rows[index];
                let token = if token == LAST_SAMPLED { last_sampled[sequence.slot as usize] } else { token };
                // SAFETY: the row is this task's.
                let values = unsafe { output.part(index * table.columns, table.columns) };
                if !enter!(simd, table.read_row(token as usize, values)) {
                    intact.store(false, Relaxed);
                }
            }
        });
        if !intact.into_inner() {
            self.report(Fault::Weights(table.name.clone()));
        }
    }

    /// Stages every row of `source` for a matrix, or only the rows of `draws`, as for decode.
    fn stage(&mut self, source: &[f32], norm: Option<Norm>, matrix: Matrix, draws: Option<&[Draw]>) {
        let matrix = &self.weights.matrices[matrix.0];
        let columns = matrix.columns;
        let input = Input {
            rows: draws.map_or(self.rows.len(), <[Draw]>::len),
            columns,
            row: &|index| &source[draws.map_or(index, |draws| draws[index].row) * columns..][..columns],
            norm: norm.map(|norm| self.scaling(norm)),
            formats: &matrix.formats,
            phase: if draws.is_some() { Phase::Decode } else { self.phase },
        };
        self.linear.stage(self.simd, self.pool, &input);
    }

    fn multiply(&mut self, matrix: Matrix, finish: Finish, output: &mut Region<f32>) {
        let matrix = &self.weights.matrices[matrix.0];
        if !self.linear.run(self.simd, self.pool, matrix, finish, output) {
            self.report(Fault::Weights(matrix.name.clone()));
        }
    }

    fn sample(&mut self, draws: &[Draw], logits: &[f32], vocab: usize, last_sampled: &mut [u32]) {
        let results = [const { OnceLock::new() }; DECODE_ROWS];
        self.pool.run(draws.len(), &|tasks, _| {
            for index in tasks {
                results[index].get_or_init(|| draws[index].sample(&logits[index * vocab..][..vocab]));
            }
        });
        for (draw, result) in draws.iter().zip(results) {
            match result.into_inner().expect("every draw was a task") {
                Ok(sampled) => {
                    last_sampled[draw.slot] = sampled.token;
                    self.output.sampled.push(sampled);
                }
                Err(fault) => self.report(fault),
            }
        }
    }
}
