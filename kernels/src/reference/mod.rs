//! The backend that the others are held to. It takes one row at a time, and is meant to be checked by eye.

mod mixers;

use std::collections::HashMap;

use tandem_model::Tensor;
use tandem_step::{Fault, LAST_SAMPLED, Limits};

use crate::batch::Row;
use crate::checksum::checksum;
use crate::{
    Backend, Batch, Error, Matrix, Mixture, Norm, Op, Output, Parts, Peers, Program, Result, Vector, peers,
};

/// Something stored, with the checksum that it had then.
struct Checked<T> {
    name: String,
    value: T,
    sum: u32,
}

#[derive(Default)]
pub struct Reference {
    matrices: Vec<Checked<Vec<Tensor>>>,
    vectors: Vec<Checked<Vec<f32>>>,
    program: Option<Program>,
    /// A token's keys, then its values, and their checksum; by operation, page and place in the page.
    cache: HashMap<(usize, u32, usize), (Vec<f32>, u32)>,
    /// The convolution's last inputs, then each head's matrix, and their checksum; by operation and slot.
    states: HashMap<(usize, u32), (Vec<f32>, u32)>,
    last_sampled: Vec<u32>,
    peers: Option<Box<dyn Peers>>,
    output: Output,
}

fn tensors_sum(tensors: &[Tensor]) -> u32 {
    tensors.iter().fold(0, |sum, tensor| sum.wrapping_add(checksum(tensor.bytes())))
}

fn dot(a: &[f32], b: impl IntoIterator<Item = f32>) -> f32 {
    a.iter().zip(b).map(|(&a, b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// From a row of gates followed by a row of ups.
fn swiglu(row: &[f32]) -> Vec<f32> {
    let (gate, up) = row.split_at(row.len() / 2);
    gate.iter().zip(up).map(|(&gate, up)| silu(gate) * up).collect()
}

/// The outputs of all the tensors, for each of `rows`.
fn multiply(tensors: &[Tensor], rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let mut outputs = vec![Vec::new(); rows.len()];
    for tensor in tensors {
        let mut weights = vec![0.0; tensor.columns()];
        for index in 0..tensor.rows() {
            tensor.format().decode(tensor.row(index), &mut weights);
            outputs
                .iter_mut()
                .zip(rows)
                .for_each(|(output, row)| output.push(dot(row, weights.iter().copied())));
        }
    }
    outputs
}

impl Reference {
    fn report(&mut self, fault: Fault) {
        if !self.output.faults.contains(&fault) {
            self.output.faults.push(fault);
        }
    }

    fn vector(&mut self, vector: Vector) -> Vec<f32> {
        let Checked { name, value, sum } = &self.vectors[vector.0];
        let values = value.clone();
        if checksum(&values) != *sum {
            self.report(Fault::Weights(name.clone()));
        }
        values
    }

    fn matrix(&mut self, matrix: Matrix) -> Vec<Tensor> {
        let Checked { name, value, sum } = &self.matrices[matrix.0];
        let tensors = value.clone();
        if tensors_sum(&tensors) != *sum {
            self.report(Fault::Weights(name.clone()));
        }
        tensors
    }

    fn normed(&mut self, norm: Norm, x: &[f32]) -> Vec<f32> {
        let scale = (dot(x, x.iter().copied()) / x.len() as f32 + norm.epsilon).sqrt().recip();
        x.iter().zip(self.vector(norm.weight)).map(|(x, weight)| x * scale * weight).collect()
    }

    fn project(&mut self, norm: Norm, matrix: Matrix, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let normed: Vec<_> = rows.iter().map(|row| self.normed(norm, row)).collect();
        multiply(&self.matrix(matrix), &normed)
    }

    fn embed(&mut self, table: Matrix, scale: f32, batch: &Batch) -> Vec<Vec<f32>> {
        let table = &self.matrix(table)[0];
        let embed = |row: Row| {
            let token = if row.token == LAST_SAMPLED {
                self.last_sampled[row.sequence.slot as usize]
            } else {
                row.token
            };
            let mut values = vec![0.0; table.columns()];
            table.format().decode(table.row(token as usize), &mut values);
            values.iter().map(|value| value * scale).collect()
        };
        batch.rows().map(embed).collect()
    }

    fn mix(&mut self, mixture: &Mixture, rows: &mut [Vec<f32>]) {
        let router = self.matrix(mixture.router);
        let sets: Vec<_> =
            mixture.sets.iter().map(|set| (set, self.matrix(set.gate_up), self.matrix(set.down))).collect();
        for row in rows {
            let normed = [self.normed(mixture.norm, row)];
            let logits = &multiply(&router, &normed)[0];
            let mut order: Vec<usize> = (0..mixture.count).collect();
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let weight = |&expert: &usize| (logits[expert] - logits[order[0]]).exp();
            let total: f32 = order[..mixture.used].iter().map(weight).sum();
            let routed = order[..mixture.used].iter().map(|expert| (*expert, weight(expert) / total));
            let shared = logits.get(mixture.shared_logit()).map(|&logit| (mixture.count, sigmoid(logit)));
            for (expert, weight) in routed.chain(shared) {
                let (set, gate_up, down) =
                    sets.iter().find(|set| set.0.experts.contains(&expert)).expect("the sets hold all");
                let index = expert - set.experts.start;
                let hidden = swiglu(&multiply(&gate_up[2 * index..][..2], &normed)[0]);
                row.iter_mut()
                    .zip(&multiply(&down[index..][..1], &[hidden])[0])
                    .for_each(|(x, y)| *x += weight * y);
            }
        }
    }

    fn run(&mut self, program: &Program, batch: &Batch, input: &[f32]) -> Result<()> {
        for copy in batch.copies() {
            for op in 0..program.ops.len() {
                if let Some(state) = self.states.get(&(op, copy.from)).cloned() {
                    self.states.insert((op, copy.to), state);
                }
            }
        }
        let mut last_sum = Vec::new();
        let mut buffers: Vec<Vec<Vec<f32>>> = vec![Vec::new(); program.buffers.len()];
        let mut operands: Vec<Vec<Vec<f32>>> = vec![Vec::new(); program.operands.len()];
        if let Some(buffer) = program.input {
            self.output.input_sum = checksum(input);
            buffers[buffer.0] = input.chunks(program.buffers[buffer.0]).map(<[f32]>::to_vec).collect();
        }
        let add = |row: &mut Vec<f32>, other: &[f32]| row.iter_mut().zip(other).for_each(|(x, y)| *x += y);
        for (index, op) in program.ops.iter().enumerate() {
            match *op {
                Op::Embed { table, scale, output } => buffers[output.0] = self.embed(table, scale, batch),
                Op::Project { input, norm, matrix, bias, output } => {
                    buffers[output.0] = self.project(norm, matrix, &buffers[input.0]);
                    if let Some(bias) = bias.map(|bias| self.vector(bias)) {
                        buffers[output.0].iter_mut().for_each(|row| add(row, &bias));
                    }
                }
                Op::Gate { input, norm, matrix, output } => {
                    operands[output.0] =
                        self.project(norm, matrix, &buffers[input.0]).iter().map(|row| swiglu(row)).collect();
                }
                Op::Attend(ref attend) => {
                    let rows = batch.rows().zip(&buffers[attend.qkv.0]);
                    operands[attend.output.0] =
                        rows.map(|(row, qkv)| self.attend(program, index, attend, row, qkv)).collect();
                }
                Op::Recur(ref recur) => {
                    let (mut outputs, mut sure) = (Vec::new(), HashMap::new());
                    for (row, input) in batch.rows().zip(&buffers[recur.input.0]) {
                        outputs.push(self.recur(index, recur, row, input));
                        let (sequence, key) = (row.sequence, (index, row.sequence.slot));
                        if row.position + (sequence.guesses as usize)
                            < sequence.start as usize + sequence.tokens.len()
                        {
                            sure.insert(key, self.states[&key].clone());
                        }
                    }
                    self.states.extend(sure);
                    operands[recur.output.0] = outputs;
                }
                Op::Mixture(ref mixture) => self.mix(mixture, &mut buffers[mixture.residual.0]),
                Op::Accumulate { input, matrix, residual } => {
                    let products = multiply(&self.matrix(matrix), &operands[input.0]);
                    buffers[residual.0]
                        .iter_mut()
                        .zip(products)
                        .for_each(|(row, product)| add(row, &product));
                }
                Op::Sum { residual, .. } => {
                    let (mut rows, first, width) =
                        (buffers[residual.0].concat(), last_sum.is_empty(), program.buffers[residual.0]);
                    rows.resize(batch.row_count() * width, 0.0);
                    last_sum.resize(rows.len(), 0.0);
                    let sum = peers::sum(self.peers()?, first, &mut rows, &mut last_sum)?;
                    self.output.sums.push(sum);
                    buffers[residual.0] = rows.chunks(width).map(<[f32]>::to_vec).collect();
                }
                Op::Sample { input, norm, matrix } => {
                    for draw in batch.draws() {
                        let mut logits =
                            self.project(norm, matrix, &buffers[input.0][draw.row..][..1]).concat();
                        if let shares @ [_, ..] = &program.vocabulary_shares[..] {
                            let own = std::mem::replace(&mut logits, vec![0.0; shares.iter().sum()]);
                            peers::gather(self.peers()?, shares, &own, &mut logits)?;
                            if self.peers()?.rank() > 0 {
                                continue;
                            }
                        }
                        match draw.sample(&logits) {
                            Some(sampled) => {
                                self.last_sampled[draw.slot] = sampled.token;
                                self.output.sampled.push(sampled);
                            }
                            None => self.report(Fault::NotFinite("output".into())),
                        }
                    }
                }
            }
        }
        self.output.rows = program.output.map(|buffer| buffers[buffer.0].concat()).unwrap_or_default();
        self.output.rows_sum = checksum(&self.output.rows);
        Ok(())
    }

    fn peers(&mut self) -> Result<&mut dyn Peers> {
        Ok(&mut **self.peers.as_mut().ok_or_else(|| Error::BadStep("it has no other ranks".into()))?)
    }
}

impl Backend for Reference {
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix> {
        let tensors = parts.tensors();
        self.matrices.push(Checked { name: name.into(), value: tensors.to_vec(), sum: tensors_sum(tensors) });
        Ok(Matrix(self.matrices.len() - 1))
    }

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector> {
        self.vectors.push(Checked { name: name.into(), value: values.to_vec(), sum: checksum(values) });
        Ok(Vector(self.vectors.len() - 1))
    }

    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()> {
        self.peers = Some(peers);
        Ok(())
    }

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        self.last_sampled = vec![0; limits.slots];
        self.program = Some(program);
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], _taps: &[crate::Tap]) -> Result<()> {
        let program = self.program.clone().ok_or_else(|| Error::BadStep("no program is prepared".into()))?;
        program.check_input(batch.row_count(), input)?;
        self.run(&program, batch, input)
    }

    fn collect(&mut self) -> Result<Output> {
        Ok(std::mem::take(&mut self.output))
    }

    fn kernels(&self) -> Vec<String> {
        vec!["reference".into()]
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        use crate::Target;
        let crate::Damage::Flip { target, .. } = damage else { return };
        match target {
            Target::Matrix(matrix) => {
                let tensor = &mut self.matrices[matrix.0].value[0];
                let mut bytes = tensor.bytes().to_vec();
                bytes[0] ^= 1;
                *tensor = Tensor::new(tensor.format(), tensor.rows(), tensor.columns(), bytes).unwrap();
            }
            Target::Vector(vector) => {
                bytemuck::cast_slice_mut::<_, u8>(&mut self.vectors[vector.0].value)[0] ^= 1
            }
            Target::State { slot, .. } | Target::History { slot, .. } => {
                let op = self.program.as_ref().unwrap().ops.iter().position(|op| matches!(op, Op::Recur(_)));
                let state = &mut self.states.get_mut(&(op.unwrap(), slot)).unwrap().0;
                let index = if matches!(target, Target::History { .. }) { 0 } else { state.len() - 1 };
                state[index] = f32::from_bits(state[index].to_bits() ^ 1);
            }
            Target::Keys { page, .. } | Target::Values { page, .. } => {
                let op = self.program.as_ref().unwrap().ops.iter().position(|op| matches!(op, Op::Attend(_)));
                let entry = &mut self.cache.get_mut(&(op.unwrap(), page, 0)).unwrap().0;
                let index = if matches!(target, Target::Keys { .. }) { 0 } else { entry.len() / 2 };
                entry[index] = f32::from_bits(entry[index].to_bits() ^ 1);
            }
        }
    }

    /// Safe Rust cannot write outside a buffer.
    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        true
    }
}
