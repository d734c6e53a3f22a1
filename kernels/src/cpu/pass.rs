//! A prepared program: its buffers, and the walk through its operations.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tandem_step::{DECODE_ROWS, Fault, LAST_SAMPLED, Limits, Phase};

use super::Weights;
use super::activations::{Input, Scaling};
use super::attention::{Attention, Request};
use super::cache::Cache;
use super::embedding::read_row;
use super::linear::{Finish, Linear};
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::recurrence::{self, Recurrence, State};
use super::routing::Routing;
use super::simd::{Simd, enter};
use crate::batch::{Draw, Row};
use crate::checksum::checksum;
use crate::{Batch, Matrix, Mixture, Norm, Op, Output, Program, Result, Vector};

/// The weights in one matrix of an expert, below which its result hangs on so few values that rounding noise
/// does not average out. The inputs of a smaller expert are refined throughout, as in decode.
const SMALL_EXPERT: usize = 1024 * 512;

pub struct Pass {
    pub program: Program,
    /// One for each attention operation.
    pub caches: Vec<Cache>,
    /// One for each DeltaNet operation.
    pub states: Vec<State>,
    buffers: Vec<Region<f32>>,
    operands: Vec<Region<f32>>,
    logits: Region<f32>,
    last_sampled: Region<u32>,
    linear: Linear,
    attention: Attention,
    recurrence: Recurrence,
    experts: Experts,
}

/// What the mixtures of a program share.
struct Experts {
    routing: Routing,
    logits: Region<f32>,
    /// By place in one set.
    gated: Region<f32>,
    /// By set, then place.
    results: Region<f32>,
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

/// The matrices that an operation multiplies by, each with how many times a row meets it.
pub fn products(op: &Op) -> Vec<(Matrix, usize)> {
    match *op {
        Op::Embed { .. } | Op::Attend(_) | Op::Recur(_) | Op::Sum { .. } => Vec::new(),
        Op::Project { matrix, .. }
        | Op::Gate { matrix, .. }
        | Op::Accumulate { matrix, .. }
        | Op::Sample { matrix, .. } => vec![(matrix, 1)],
        Op::Mixture(Mixture { router, ref sets, .. }) => (sets.iter())
            .flat_map(|set| [set.gate_up, set.down].map(|matrix| (matrix, set.choices.len())))
            .chain([(router, 1)])
            .collect(),
    }
}

impl Experts {
    fn new(arena: &mut Arena, program: &Program, weights: &Weights, rows: usize) -> Result<Self> {
        let most = |size: &dyn Fn(&Mixture) -> usize| {
            let sizes =
                program.ops.iter().map(|op| if let Op::Mixture(mixture) = op { size(mixture) } else { 0 });
            sizes.max().unwrap_or(0)
        };
        let outputs = |matrix: Matrix| weights.matrices[matrix.0].outputs;
        let gated = |mixture: &Mixture| {
            mixture.sets.iter().map(|set| set.choices.len() * outputs(set.gate_up)).max().unwrap_or(0)
        };
        let results = |mixture: &Mixture| mixture.choices() * program.buffers[mixture.residual.0];
        Ok(Self {
            routing: Routing::new(arena, rows, most(&Mixture::choices), most(&|mixture| mixture.count + 1))?,
            logits: arena.touched(&[rows, most(&|mixture| outputs(mixture.router))])?,
            gated: arena.touched(&[rows, most(&gated)])?,
            results: arena.touched(&[rows, most(&results)])?,
        })
    }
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
        let uses: Vec<_> = (program.ops.iter().flat_map(products))
            .map(|(matrix, times)| (&weights.matrices[matrix.0], limits.rows.saturating_mul(times)))
            .collect();
        Ok(Self {
            buffers: rows_of(&program.buffers)?,
            operands: rows_of(&program.operands)?,
            logits: arena
                .touched(&[limits.rows.min(DECODE_ROWS), program.ops.iter().map(vocab).max().unwrap_or(0)])?,
            last_sampled: arena.touched(&[limits.slots])?,
            linear: Linear::new(arena, &uses, threads)?,
            recurrence: Recurrence::new(arena, &program, limits)?,
            experts: Experts::new(arena, &program, weights, limits.rows)?,
            states: recurrence::shapes(&program)
                .map(|heads| State::new(arena, heads, limits.slots))
                .collect::<Result<_>>()?,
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
        let Self {
            program,
            caches,
            states,
            buffers,
            operands,
            logits,
            last_sampled,
            linear,
            attention,
            recurrence,
            experts,
        } = self;
        let (rows, phase): (Vec<_>, _) = (batch.rows().collect(), batch.phase());
        if let Some(buffer) = program.input {
            buffers[buffer.0][..input.len()].copy_from_slice(input);
        }
        attention.begin(pool, &program.rope, &rows);
        recurrence.begin(batch);
        let mut walk = Walk { simd, pool, weights, linear, phase, rows: &rows, output: Output::default() };
        let (mut caches, mut states) = (caches.iter_mut(), states.iter_mut());
        for op in &program.ops {
            match *op {
                Op::Embed { table, scale, output } => {
                    walk.embed(table, scale, last_sampled, &mut buffers[output.0])
                }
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
                        scale: attend.scale,
                        gated: attend.gated,
                        qkv: &buffers[attend.qkv.0],
                    };
                    let cache = caches.next().expect("each attention operation has a cache");
                    if !attention.run(simd, walk.pool, &request, cache, &mut operands[attend.output.0]) {
                        walk.report(Fault::Cache(attend.name.clone()));
                    }
                }
                Op::Recur(ref recur) => {
                    let request = recurrence::Request {
                        input: &buffers[recur.input.0],
                        convolution: walk.vector(recur.convolution),
                        rate: walk.vector(recur.rate),
                        bias: walk.vector(recur.bias),
                        norm: walk.scaling(recur.norm),
                    };
                    let state = states.next().expect("each DeltaNet operation has a state");
                    if !recurrence.run(simd, walk.pool, &request, state, &mut operands[recur.output.0]) {
                        walk.report(Fault::State(recur.name.clone()));
                    }
                }
                Op::Mixture(ref mixture) => walk.mix(mixture, experts, &mut buffers[mixture.residual.0]),
                Op::Accumulate { input, matrix, residual } => {
                    walk.stage(&operands[input.0], None, matrix, None);
                    walk.multiply(matrix, Finish::Add, &mut buffers[residual.0]);
                }
                Op::Sum { .. } => (),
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
        (walk.output.input_sum, walk.output.rows_sum) = (checksum(input), checksum(&walk.output.rows));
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

    fn embed(&mut self, table: Matrix, scale: f32, last_sampled: &[u32], output: &mut Region<f32>) {
        let (simd, rows, table) = (self.simd, self.rows, &self.weights.matrices[table.0]);
        let intact = AtomicBool::new(true);
        self.pool.run(rows.len(), &|tasks, _| {
            for index in tasks {
                let Row { token, sequence, .. } = rows[index];
                let token = if token == LAST_SAMPLED { last_sampled[sequence.slot as usize] } else { token };
                // SAFETY: the row is this task's.
                let values = unsafe { output.part(index * table.columns, table.columns) };
                if !read_row(simd, table, token as usize, values) {
                    intact.store(false, Relaxed);
                }
                values.iter_mut().for_each(|value| *value *= scale);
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
            places: None,
            norm: norm.map(|norm| self.scaling(norm)),
            formats: &matrix.formats,
            phase: if draws.is_some() { Phase::Decode } else { self.phase },
        };
        self.linear.activations.cut(&[input.rows as u32]);
        self.linear.activations.stage(self.simd, self.pool, &input);
    }

    fn multiply(&mut self, matrix: Matrix, finish: Finish, output: &mut Region<f32>) {
        self.multiply_from(0, matrix, finish, output);
    }

    fn multiply_from(&mut self, first_row: usize, matrix: Matrix, finish: Finish, output: &mut Region<f32>) {
        let matrix = &self.weights.matrices[matrix.0];
        if !self.linear.run(self.simd, self.pool, matrix, finish, output, first_row) {
            self.report(Fault::Weights(matrix.name.clone()));
        }
    }

    fn mix(&mut self, mixture: &Mixture, experts: &mut Experts, residual: &mut Region<f32>) {
        let Experts { routing, logits, gated, results } = experts;
        let (matrices, rows, store) = (&self.weights.matrices, self.rows.len(), Finish::Store { bias: None });
        let router = &matrices[mixture.router.0];
        self.stage(residual, Some(mixture.norm), mixture.router, None);
        self.multiply(mixture.router, store, logits);
        routing.choose(self.pool, mixture, &logits[..rows * router.outputs], router.outputs);
        for set in &mixture.sets {
            let (places, ends) = routing.sort(mixture, set, rows);
            let (gate_up, down) = (&matrices[set.gate_up.0], &matrices[set.down.0]);
            let phase = if down.outputs * down.columns < SMALL_EXPERT { Phase::Decode } else { self.phase };
            let input = Input {
                rows,
                columns: gate_up.columns,
                row: &|row| &residual[row * gate_up.columns..][..gate_up.columns],
                places: Some(places),
                norm: Some(self.scaling(mixture.norm)),
                formats: &gate_up.formats,
                phase,
            };
            self.linear.activations.cut(ends);
            self.linear.activations.stage(self.simd, self.pool, &input);
            self.multiply(set.gate_up, Finish::Gate, gated);
            let input = Input {
                rows: places.len(),
                columns: down.columns,
                row: &|place| &gated[place * down.columns..][..down.columns],
                places: None,
                norm: None,
                formats: &down.formats,
                phase,
            };
            self.linear.activations.stage(self.simd, self.pool, &input);
            self.multiply_from(rows * set.choices.start, set.down, store, results);
        }
        routing.combine(self.simd, self.pool, mixture, results, [rows, router.columns], residual);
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
                Some(sampled) => {
                    last_sampled[draw.slot] = sampled.token;
                    self.output.sampled.push(sampled);
                }
                None => self.report(Fault::NotFinite("output".into())),
            }
        }
    }
}
