//! The walk through a program's operations.

use tandem_step::{Fault, LAST_SAMPLED};

use super::plain::{multiply, route, swiglu, weights};
use super::{Reference, Rows};
use crate::batch::Row;
use crate::checksum::checksum;
use crate::{Batch, Error, Matrix, Mixture, Norm, Op, Peers, Program, Recording, Result, Tap, peers};

fn add(row: &mut [f32], weight: f32, other: &[f32]) {
    row.iter_mut().zip(other).for_each(|(x, y)| *x += weight * y);
}

impl Reference {
    pub(super) fn run(
        &mut self,
        program: &Program,
        batch: &Batch,
        input: &[f32],
        taps: &[Tap],
    ) -> Result<()> {
        for copy in batch.copies() {
            for op in 0..program.ops.len() {
                if let Some(state) = self.states.get(&(op, copy.from)).cloned() {
                    self.states.insert((op, copy.to), state);
                }
            }
        }
        let mut last_sum = Vec::new();
        let mut buffers: Vec<Rows> = vec![Vec::new(); program.buffers.len()];
        let mut operands: Vec<Rows> = vec![Vec::new(); program.operands.len()];
        if let Some(buffer) = program.input {
            self.output.input_sum = checksum(input);
            if !input.iter().all(|value| value.is_finite()) {
                self.not_finite("input".into());
            }
            buffers[buffer.0] = input.chunks(program.buffers[buffer.0]).map(<[f32]>::to_vec).collect();
        }
        for (index, own) in program.ops.iter().enumerate() {
            let taps: Vec<Tap> = taps.iter().copied().filter(|tap| tap.op == index).collect();
            let key = (index, batch.phase());
            let op = self.replaced.get(&key).filter(|_| !self.plain.contains(&key)).unwrap_or(own).clone();
            let product = |inputs: &Rows, outputs: &Rows, row: usize| Recording::Product {
                input: inputs[row].clone(),
                output: outputs[row].clone(),
            };
            let residual = match op {
                Op::Embed { table, scale, output } => {
                    buffers[output.0] = self.embed(table, scale, batch);
                    self.record(&taps, |row| Recording::Embed { output: buffers[output.0][row].clone() });
                    &buffers[output.0]
                }
                Op::Project { input, norm, matrix, bias, output } => {
                    let mut rows = self.project(norm, matrix, &buffers[input.0]);
                    if let Some(bias) = bias.map(|bias| self.vector(bias)) {
                        rows.iter_mut().for_each(|row| add(row, 1.0, &bias));
                    }
                    self.record(&taps, |row| product(&buffers[input.0], &rows, row));
                    buffers[output.0] = rows;
                    continue;
                }
                Op::Gate { input, norm, matrix, output } => {
                    operands[output.0] =
                        self.project(norm, matrix, &buffers[input.0]).iter().map(|row| swiglu(row)).collect();
                    self.record(&taps, |row| product(&buffers[input.0], &operands[output.0], row));
                    continue;
                }
                Op::Attend(ref actual) => {
                    let Op::Attend(attend) = own else { unreachable!("a replacement is of the same kind") };
                    operands[attend.output.0] = self.attend(
                        &program.rope,
                        (index, attend, actual),
                        batch,
                        &buffers[attend.qkv.0],
                        &taps,
                    );
                    continue;
                }
                Op::Recur(ref recur) => {
                    operands[recur.output.0] =
                        self.recur(index, recur, batch, &buffers[recur.input.0], &taps);
                    continue;
                }
                Op::Mixture(ref mixture) => {
                    let recordings = self.mix(mixture, &mut buffers[mixture.residual.0]);
                    self.record(&taps, |row| recordings[row].clone());
                    &buffers[mixture.residual.0]
                }
                Op::Accumulate { input, matrix, residual } => {
                    let (before, rows) = (buffers[residual.0].clone(), &mut buffers[residual.0]);
                    let products = multiply(&self.matrix(matrix), &operands[input.0]);
                    rows.iter_mut().zip(products).for_each(|(row, product)| add(row, 1.0, &product));
                    self.record(&taps, |row| Recording::Accumulate {
                        input: operands[input.0][row].clone(),
                        residual: [before[row].clone(), rows[row].clone()],
                    });
                    &buffers[residual.0]
                }
                Op::Sum { residual, .. } => {
                    let (mut rows, first, width) =
                        (buffers[residual.0].concat(), last_sum.is_empty(), program.buffers[residual.0]);
                    rows.resize(batch.row_count() * width, 0.0);
                    last_sum.resize(rows.len(), 0.0);
                    let sum = peers::sum(self.peers()?, first, &mut rows, &mut last_sum)?;
                    self.output.sums.push(sum);
                    buffers[residual.0] = rows.chunks(width).map(<[f32]>::to_vec).collect();
                    &buffers[residual.0]
                }
                Op::Sample { input, norm, matrix } => {
                    let logits = self.sample(program, norm, matrix, batch, &buffers[input.0])?;
                    self.record(&taps, |row| product(&buffers[input.0], &logits, row));
                    continue;
                }
            };
            if !residual.iter().flatten().all(|value| value.is_finite()) {
                self.not_finite(own.site(|matrix| &self.matrices[matrix.0].name).into());
            }
        }
        self.output.rows = program.output.map(|buffer| buffers[buffer.0].concat()).unwrap_or_default();
        self.output.rows_sum = checksum(&self.output.rows);
        Ok(())
    }

    fn record(&mut self, taps: &[Tap], of_row: impl Fn(usize) -> Recording) {
        self.output.recordings.extend(taps.iter().map(|tap| of_row(tap.row)));
    }

    /// Only the first site is to blame.
    fn not_finite(&mut self, site: String) {
        if !self.output.faults.iter().any(|fault| matches!(fault, Fault::NotFinite(_))) {
            self.output.faults.push(Fault::NotFinite(site));
        }
    }

    fn project(&mut self, norm: Norm, matrix: Matrix, rows: &[Vec<f32>]) -> Rows {
        let normed: Vec<_> = rows.iter().map(|row| self.normed(norm, row)).collect();
        multiply(&self.matrix(matrix), &normed)
    }

    fn embed(&mut self, table: Matrix, scale: f32, batch: &Batch) -> Rows {
        let table = &self.matrix(table)[0];
        let embed = |Row { token, sequence, .. }| {
            let token = if token == LAST_SAMPLED { self.last_sampled[sequence.slot as usize] } else { token };
            weights(table, token as usize).iter().map(|value| value * scale).collect()
        };
        batch.rows().map(embed).collect()
    }

    /// Returns a recording of each row.
    fn mix(&mut self, mixture: &Mixture, rows: &mut Rows) -> Vec<Recording> {
        let router = self.matrix(mixture.router);
        let sets: Vec<_> =
            mixture.sets.iter().map(|set| (set, self.matrix(set.gate_up), self.matrix(set.down))).collect();
        let mix = |row: &mut Vec<f32>| {
            let (before, normed) = (row.clone(), [self.normed(mixture.norm, row)]);
            let (logits, mut hidden) = (multiply(&router, &normed).concat(), Vec::new());
            for (choice, (expert, weight)) in route(mixture, &logits).into_iter().enumerate() {
                let (set, gate_up, down) =
                    sets.iter().find(|set| set.0.experts.contains(&expert)).expect("the sets hold all");
                let index = expert - set.experts.start;
                hidden.push(swiglu(&multiply(&gate_up[2 * index..][..2], &normed)[0]));
                add(row, weight, &multiply(&down[index..][..1], &hidden[choice..])[0]);
            }
            Recording::Mixture { residual: [before, row.clone()], logits, hidden }
        };
        rows.iter_mut().map(mix).collect()
    }

    /// Returns this rank's logits for each row that draws, and nothing for the others.
    fn sample(
        &mut self,
        program: &Program,
        norm: Norm,
        matrix: Matrix,
        batch: &Batch,
        rows: &Rows,
    ) -> Result<Rows> {
        let mut own = vec![Vec::new(); rows.len()];
        for draw in batch.draws() {
            own[draw.row] = self.project(norm, matrix, &rows[draw.row..][..1]).concat();
        }
        let (mut logits, shares) = (own.concat(), &program.vocabulary_shares);
        let draws = batch.draws().count();
        if !shares.is_empty() && draws > 0 {
            let part = std::mem::replace(&mut logits, vec![0.0; draws * shares.iter().sum::<usize>()]);
            peers::gather(self.peers()?, shares, &part, &mut logits)?;
            if self.peers()?.rank() > 0 {
                return Ok(own);
            }
        }
        for (index, draw) in batch.draws().enumerate() {
            let vocab = logits.len() / draws;
            match draw.sample(&logits[index * vocab..][..vocab]) {
                Some(sampled) => {
                    self.last_sampled[draw.slot] = sampled.token;
                    self.output.sampled.push(sampled);
                }
                None => self.not_finite("output".into()),
            }
        }
        Ok(own)
    }

    fn peers(&mut self) -> Result<&mut dyn Peers> {
        Ok(&mut **self.peers.as_mut().ok_or_else(|| Error::BadStep("it has no other ranks".into()))?)
    }
}
