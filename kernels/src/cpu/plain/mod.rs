//! Operations by plain code, for when a fast kernel is no longer trusted.
//!
//! The arithmetic is the reference's. Nothing here calls a fast kernel or a format's routine: weights go back to
//! their stored bytes, and the cache and the state are read and written value by value.

mod mixers;
mod products;

pub use self::mixers::{read_entry, read_state};
use super::pass::Pass;
use super::taps::Trace;
use crate::reference::plain::{dot, normed, route};
use crate::{Buffer, Mixture, Norm, Op, Tap};

type Rows = Vec<Vec<f32>>;

fn write(target: &mut [f32], rows: &[Vec<f32>]) {
    target.iter_mut().zip(rows.iter().flatten()).for_each(|(target, &value)| *target = value);
}

fn add(target: &mut [f32], weight: f32, values: &[f32]) {
    target.iter_mut().zip(values).for_each(|(target, value)| *target += weight * value);
}

impl Pass<'_> {
    /// A mixture returns a trace for each tap.
    pub fn plain(&mut self, op: &Op, taps: &[Tap]) -> Vec<Trace> {
        let all = 0..self.rows.len();
        match *op {
            Op::Embed { table, scale, output } => {
                let mut rows = self.look_up(table);
                rows.iter_mut().flatten().for_each(|value| *value *= scale);
                write(&mut self.scratch.buffers[output.0], &rows);
            }
            Op::Project { input, norm, matrix, bias, output } => {
                let normed = self.normed(input, norm, all);
                let mut rows = self.product(matrix, 0, &normed);
                if let Some(bias) = bias.map(|bias| self.verdict.vector(bias)) {
                    rows.iter_mut().for_each(|row| add(row, 1.0, bias));
                }
                write(&mut self.scratch.buffers[output.0], &rows);
            }
            Op::Gate { input, norm, matrix, output } => {
                let normed = self.normed(input, norm, all);
                let rows = self.product(matrix, 0, &normed);
                write(&mut self.scratch.operands[output.0], &rows);
            }
            Op::Accumulate { input, matrix, residual } => {
                let inputs: Rows = all.map(|row| self.operand(input, row).to_vec()).collect();
                let products = self.product(matrix, 0, &inputs).concat();
                add(&mut self.scratch.buffers[residual.0], 1.0, &products);
            }
            Op::Sample { input, norm, matrix } if !self.draws.is_empty() => {
                let normed = self.normed(input, norm, self.draws.iter().map(|draw| draw.row));
                let rows = self.product(matrix, 0, &normed);
                write(&mut self.scratch.logits, &rows);
            }
            Op::Attend(ref attend) => self.plain_attention(attend),
            Op::Recur(ref recur) => self.plain_recurrence(recur),
            Op::Mixture(ref mixture) => {
                let traces = self.plain_mixture(mixture);
                return taps.iter().map(|tap| traces[tap.row].clone()).collect();
            }
            Op::Sample { .. } | Op::Sum { .. } => (),
        }
        Vec::new()
    }

    fn normed(&mut self, input: Buffer, norm: Norm, rows: impl Iterator<Item = usize>) -> Rows {
        let (weights, mut finite) = (self.verdict.vector(norm.weight), true);
        let rows = rows.map(|row| self.row(input, row)).inspect(|row| finite &= dot(row, row).is_finite());
        let rows = rows.map(|row| normed(row, weights, norm.epsilon)).collect();
        self.verdict.finite(finite);
        rows
    }

    /// A row adds its experts' results in the order of their numbers. Returns a trace of each row.
    fn plain_mixture(&mut self, mixture: &Mixture) -> Vec<Trace> {
        let normed = self.normed(mixture.residual, mixture.norm, 0..self.rows.len());
        let (mut traces, mut choosers) = (Vec::new(), vec![Vec::new(); mixture.count + 1]);
        for (row, logits) in self.product(mixture.router, 0, &normed).into_iter().enumerate() {
            for (choice, (expert, weight)) in route(mixture, &logits).into_iter().enumerate() {
                choosers[expert].push((row, choice, weight));
            }
            traces.push(Trace { logits, hidden: vec![Vec::new(); mixture.choices()] });
        }
        for set in &mixture.sets {
            for (index, choosers) in
                choosers[set.experts.clone()].iter().enumerate().filter(|set| !set.1.is_empty())
            {
                let inputs: Rows = choosers.iter().map(|chooser| normed[chooser.0].clone()).collect();
                let hidden = self.product(set.gate_up, index, &inputs);
                let results = self.product(set.down, index, &hidden);
                for ((&(row, choice, weight), hidden), result) in choosers.iter().zip(hidden).zip(results) {
                    add(&mut self.scratch.buffers[mixture.residual.0][row * result.len()..], weight, &result);
                    traces[row].hidden[choice] = hidden;
                }
            }
        }
        traces
    }
}
