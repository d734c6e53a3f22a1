//! Which fast kernels an operation runs, and their names.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tandem_step::{Fault, KvType, Phase};

use super::activations::Input;
use super::embedding::read_row;
use super::formats::is_float;
use super::linear::{Finish, products};
use super::memory::Region;
use super::pass::Pass;
use super::scratch::Scratch;
use super::simd::on_tier;
use super::taps::Trace;
use super::{Weights, attention, recurrence};
use crate::{Buffer, Matrix, Norm, Op, Tap};

/// See [`crate::Backend::kernel`].
pub fn name(op: &Op, weights: &Weights, phase: Phase, rows: usize) -> String {
    let formats = products(op).into_iter().flat_map(|(matrix, _)| &weights.matrices[matrix.0].formats);
    let formats: BTreeSet<_> = formats.collect();
    let variant =
        if rows == 1 && formats.iter().any(|&&format| !is_float(format)) { ", one row" } else { "" };
    let formats = formats.iter().map(ToString::to_string).collect::<Vec<_>>().join("+");
    match op {
        Op::Embed { table, .. } => format!("embed {}", weights.matrices[table.0].formats[0]),
        Op::Project { .. } => format!("project {formats}{variant}"),
        Op::Gate { .. } => format!("gate {formats}{variant}"),
        Op::Accumulate { .. } => format!("accumulate {formats}{variant}"),
        Op::Mixture(_) => format!("experts {formats}{variant}"),
        Op::Sample { .. } => format!("head {formats}{variant}"),
        Op::Attend(attend) => {
            let kind = if phase == Phase::Decode { "split" } else { "flash" };
            let kv = if attend.kv == KvType::Q8 { "q8" } else { "f16" };
            format!("{kind} attention, {kv} heads of {}", attend.heads.size)
        }
        Op::Recur(_) if phase == Phase::Decode => "recurrent DeltaNet".into(),
        Op::Recur(_) => "chunked DeltaNet".into(),
        Op::Sum { .. } => "sum on the host".into(),
    }
}

impl Pass<'_> {
    /// A mixture returns a trace for each tap.
    pub fn fast(&mut self, op: &Op, taps: &[Tap]) -> Vec<Trace> {
        let (tier, phase, rows) = (self.tier, self.phase, self.rows);
        match *op {
            Op::Embed { table, scale, output } => self.embed(table, scale, output),
            Op::Project { input, norm, matrix, bias, output } => {
                self.stage(|scratch| &scratch.buffers[input.0], Some(norm), matrix, false);
                let bias = bias.map(|bias| self.verdict.vector(bias));
                self.multiply(matrix, Finish::Store { bias }, |scratch| &mut scratch.buffers[output.0], 0);
            }
            Op::Gate { input, norm, matrix, output } => {
                self.stage(|scratch| &scratch.buffers[input.0], Some(norm), matrix, false);
                self.multiply(matrix, Finish::Gate, |scratch| &mut scratch.operands[output.0], 0);
            }
            Op::Accumulate { input, matrix, residual } => {
                self.stage(|scratch| &scratch.operands[input.0], None, matrix, false);
                self.multiply(matrix, Finish::Add, |scratch| &mut scratch.buffers[residual.0], 0);
            }
            Op::Sample { input, norm, matrix } if !self.draws.is_empty() => {
                self.stage(|scratch| &scratch.buffers[input.0], Some(norm), matrix, true);
                self.multiply(matrix, Finish::Store { bias: None }, |scratch| &mut scratch.logits, 0);
            }
            Op::Attend(ref attend) => {
                let Scratch { attention, caches, buffers, operands, .. } = self.scratch;
                let request = attention::Request {
                    phase,
                    rows,
                    heads: attend.heads,
                    norms: attend.norms.map(|norms| norms.map(|norm| self.verdict.scaling(norm))),
                    scale: attend.scale,
                    gated: attend.gated,
                    checked: self.program.checked,
                    qkv: &buffers[attend.qkv.0],
                };
                let (cache, output) = (&mut caches[self.cache], &mut operands[attend.output.0]);
                let intact = on_tier!(tier, |simd| attention.run(simd, self.pool, &request, cache, output));
                self.verdict.require(intact, Fault::Cache, &attend.name);
            }
            Op::Recur(ref recur) => {
                let Scratch { recurrence, states, buffers, operands, .. } = self.scratch;
                let request = recurrence::Request {
                    phase,
                    input: &buffers[recur.input.0],
                    convolution: self.verdict.vector(recur.convolution),
                    rate: self.verdict.vector(recur.rate),
                    bias: self.verdict.vector(recur.bias),
                    norm: self.verdict.scaling(recur.norm),
                };
                let (state, output) = (&mut states[self.state], &mut operands[recur.output.0]);
                let intact = on_tier!(tier, |simd| recurrence.run(simd, self.pool, &request, state, output));
                self.verdict.require(intact, Fault::State, &recur.name);
            }
            Op::Mixture(ref mixture) => return self.mix(mixture, taps),
            Op::Sample { .. } | Op::Sum { .. } => (),
        }
        Vec::new()
    }

    fn embed(&mut self, table: Matrix, scale: f32, output: Buffer) {
        let (tokens, table, intact) = (self.tokens(), &self.weights.matrices[table.0], AtomicBool::new(true));
        self.pool.run(tokens.len(), &|tasks, _| {
            for index in tasks {
                // SAFETY: the row is this task's.
                let values =
                    unsafe { self.scratch.buffers[output.0].part(index * table.columns, table.columns) };
                if !on_tier!(self.tier, |simd| read_row(simd, table, tokens[index], values)) {
                    intact.store(false, Relaxed);
                }
                values.iter_mut().for_each(|value| *value *= scale);
            }
        });
        self.verdict.matrix(intact.into_inner(), table);
    }

    /// Stages every row of `source` for a matrix, or only those that are `drawn` from.
    pub fn stage(
        &mut self,
        source: impl Fn(&Scratch) -> &Region<f32>,
        norm: Option<Norm>,
        matrix: Matrix,
        drawn: bool,
    ) {
        let (source, matrix, draws) = (source(self.scratch), &self.weights.matrices[matrix.0], self.draws);
        let input = Input {
            rows: if drawn { draws.len() } else { self.rows.len() },
            columns: matrix.columns,
            row: &|index| {
                &source[if drawn { draws[index].row } else { index } * matrix.columns..][..matrix.columns]
            },
            places: None,
            norm: norm.map(|norm| self.verdict.scaling(norm)),
            formats: &matrix.formats,
            exact: false,
        };
        self.linear.activations.cut(&[input.rows as u32]);
        self.verdict.finite(self.linear.stage(self.tier, self.pool, &input));
    }

    /// Multiplies what was staged last. Its results start at row `first_row` of `output`.
    pub fn multiply(
        &mut self,
        matrix: Matrix,
        finish: Finish,
        output: impl Fn(&mut Scratch) -> &mut Region<f32>,
        first_row: usize,
    ) {
        let (matrix, output) = (&self.weights.matrices[matrix.0], output(self.scratch));
        let intact =
            on_tier!(self.tier, |simd| self.linear.run(simd, self.pool, matrix, finish, output, first_row));
        self.verdict.matrix(intact, matrix);
    }
}
