//! Recordings, read from memory before and after an operation, whichever code ran it.

use super::pass::Pass;
use super::plain::{read_entry, read_state};
use crate::reference::plain::{Attention, Recurrence};
use crate::{Mixture, Op, Operand, Recording, Recur, Tap, Vector};

/// What one row had on its way through a mixture.
#[derive(Clone)]
pub struct Trace {
    pub logits: Vec<f32>,
    pub hidden: Vec<Vec<f32>>,
}

impl Pass<'_> {
    pub fn operand(&self, operand: Operand, row: usize) -> &[f32] {
        let width = self.program.operands[operand.0];
        &self.scratch.operands[operand.0][row * width..][..width]
    }

    /// What the operation overwrites of a tap's recording.
    fn overwritten(&self, op: &Op, tap: &Tap) -> Vec<f32> {
        match *op {
            Op::Accumulate { residual, .. } | Op::Mixture(Mixture { residual, .. }) => {
                self.row(residual, tap.row).to_vec()
            }
            Op::Recur(_) => read_state(
                &self.scratch.states[self.state],
                self.rows[tap.row].sequence.slot as usize,
                tap.head,
            ),
            _ => Vec::new(),
        }
    }

    pub fn before(&self, op: &Op, taps: &[Tap]) -> Vec<Vec<f32>> {
        taps.iter().map(|tap| self.overwritten(op, tap)).collect()
    }

    pub fn record(
        &mut self,
        op: &Op,
        taps: &[Tap],
        before: Vec<Vec<f32>>,
        traces: Vec<Trace>,
    ) -> Vec<Recording> {
        let weights = self.weights;
        let values = |vector: Vector| &*weights.vectors[vector.0].values;
        let (mut plain, mut traces) = (Vec::new().into_iter(), traces.into_iter());
        if let Op::Attend(attend) = op {
            let norms = attend.norms.map(|norms| norms.map(|norm| values(norm.weight)));
            let attention = Attention { attend, rope: &self.program.rope, norms };
            let heads: Vec<_> = taps.iter().map(|tap| (tap.row, tap.head)).collect();
            plain = self.attend_plainly(&attention, &heads).into_iter();
        }
        let record = |(tap @ &Tap { row, head, .. }, before): (&Tap, Vec<f32>)| {
            let both = [before, self.overwritten(op, tap)];
            let product = |input, output: &[f32]| Recording::Product {
                input: self.row(input, row).to_vec(),
                output: output.to_vec(),
            };
            match *op {
                Op::Embed { output, .. } => Recording::Embed { output: self.row(output, row).to_vec() },
                Op::Project { input, output, .. } => product(input, self.row(output, row)),
                Op::Gate { input, output, .. } => product(input, self.operand(output, row)),
                Op::Sample { input, matrix, .. } => {
                    let draw =
                        self.draws.iter().position(|draw| draw.row == row).expect("the tapped row draws");
                    let vocab = self.weights.matrices[matrix.0].outputs;
                    product(input, &self.scratch.logits[draw * vocab..][..vocab])
                }
                Op::Accumulate { input, .. } => {
                    Recording::Accumulate { input: self.operand(input, row).to_vec(), residual: both }
                }
                Op::Mixture(_) => {
                    let Trace { logits, hidden } = traces.next().expect("a mixture traces each tap");
                    Recording::Mixture { residual: both, logits, hidden }
                }
                Op::Attend(ref attend) => {
                    let (cache, size) = (&self.scratch.caches[self.cache], attend.heads.size);
                    let (mut entry, own) = (vec![0.0; 2 * size], self.rows[row]);
                    read_entry(cache, head / attend.heads.group(), own.pages, own.position, &mut entry);
                    Recording::Attend {
                        qkv: self.row(attend.qkv, row).to_vec(),
                        entry,
                        plain: plain.next().expect("each tap was a task"),
                        output: self.operand(attend.output, row)[head * size..][..size].to_vec(),
                    }
                }
                Op::Recur(ref recur @ Recur { convolution, rate, bias, norm, .. }) => {
                    let [convolution, rate, bias, norm] = [convolution, rate, bias, norm.weight].map(values);
                    let recurrence = Recurrence { recur, convolution, rate, bias, norm };
                    let mut runs = self.scratch.recurrence.runs.iter();
                    let rows =
                        runs.find(|run| run.rows.contains(&row)).expect("the batch has the row").rows.clone();
                    let output = |row| &self.operand(recur.output, row)[head * norm.len()..][..norm.len()];
                    Recording::Recur {
                        inputs: rows
                            .clone()
                            .flat_map(|row| recurrence.inputs(self.row(recur.input, row), head))
                            .collect(),
                        state: both,
                        output: rows.flat_map(output).copied().collect(),
                    }
                }
                Op::Sum { .. } => unreachable!("a sum is not tapped"),
            }
        };
        taps.iter().zip(before).map(record).collect()
    }
}
