//! The backend that the others are held to. It takes one row at a time, and is meant to be checked by eye.

use std::collections::HashMap;

use half::f16;
use tandem_model::Tensor;
use tandem_step::{Fault, LAST_SAMPLED, Limits, PAGE_TOKENS};

use crate::batch::Row;
use crate::checksum::checksum;
use crate::{Attend, Backend, Batch, Error, Matrix, Norm, Op, Output, Parts, Program, Result, Vector};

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
    cache: HashMap<(usize, u32, usize), (Vec<f16>, u32)>,
    last_sampled: Vec<u32>,
    output: Output,
}

fn tensors_sum(tensors: &[Tensor]) -> u32 {
    tensors.iter().fold(0, |sum, tensor| sum.wrapping_add(checksum(tensor.bytes())))
}

fn dot(a: &[f32], b: impl IntoIterator<Item = f32>) -> f32 {
    a.iter().zip(b).map(|(&a, b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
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

    /// The outputs of all parts of the matrix, for each of `rows`.
    fn multiply(&mut self, matrix: Matrix, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let mut outputs = vec![Vec::new(); rows.len()];
        for tensor in self.matrix(matrix) {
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

    fn project(&mut self, norm: Norm, matrix: Matrix, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let normed: Vec<_> = rows.iter().map(|row| self.normed(norm, row)).collect();
        self.multiply(matrix, &normed)
    }

    fn embed(&mut self, table: Matrix, batch: &Batch) -> Vec<Vec<f32>> {
        let table = &self.matrix(table)[0];
        let embed = |row: Row| {
            let token = if row.token == LAST_SAMPLED {
                self.last_sampled[row.sequence.slot as usize]
            } else {
                row.token
            };
            let mut values = vec![0.0; table.columns()];
            table.format().decode(table.row(token as usize), &mut values);
            values
        };
        batch.rows().map(embed).collect()
    }

    fn attend(&mut self, program: &Program, op: usize, attend: &Attend, row: Row, qkv: &[f32]) -> Vec<f32> {
        let heads = attend.heads;
        let mut parts: Vec<Vec<f32>> = qkv.chunks(heads.size).map(<[f32]>::to_vec).collect();
        for (index, head) in parts[..heads.queries + heads.kv].iter_mut().enumerate() {
            if let Some([query_norm, key_norm]) = attend.norms {
                *head = self.normed(if index < heads.queries { query_norm } else { key_norm }, head);
            }
            let pairs = program.rope.frequencies.len();
            for (i, (cos, sin)) in program.rope.turns(row.position).enumerate() {
                (head[i], head[i + pairs]) =
                    (head[i] * cos - head[i + pairs] * sin, head[i + pairs] * cos + head[i] * sin);
            }
        }
        let place = |position: usize| (op, row.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
        let entry: Vec<f16> = parts[heads.queries..].concat().into_iter().map(f16::from_f32).collect();
        let sum = checksum(&entry);
        self.cache.insert(place(row.position), (entry, sum));

        let entries: Vec<_> =
            (0..=row.position).filter_map(|position| self.cache.get(&place(position))).collect();
        let mut output = Vec::new();
        for (index, query) in parts[..heads.queries].iter().enumerate() {
            let key = index / heads.group() * heads.size;
            let value = key + heads.kv * heads.size;
            let score = |entry: &[f16]| {
                dot(query, entry[key..].iter().map(|k| k.to_f32())) / (heads.size as f32).sqrt()
            };
            let scores: Vec<f32> = entries.iter().map(|(entry, _)| score(entry)).collect();
            let most = scores.iter().copied().fold(f32::MIN, f32::max);
            let weights: Vec<f32> = scores.iter().map(|score| (score - most).exp()).collect();
            let total = dot(&weights, std::iter::repeat(1.0));
            let mean = |i| dot(&weights, entries.iter().map(|(entry, _)| f16::to_f32(entry[i]))) / total;
            output.extend((value..value + heads.size).map(mean));
        }
        if entries.len() <= row.position || entries.iter().any(|(entry, sum)| checksum(entry) != *sum) {
            self.report(Fault::Cache(attend.name.clone()));
        }
        output
    }

    fn run(&mut self, program: &Program, batch: &Batch, input: &[f32]) {
        let mut buffers: Vec<Vec<Vec<f32>>> = vec![Vec::new(); program.buffers.len()];
        let mut operands: Vec<Vec<Vec<f32>>> = vec![Vec::new(); program.operands.len()];
        if let Some(buffer) = program.input {
            buffers[buffer.0] = input.chunks(program.buffers[buffer.0]).map(<[f32]>::to_vec).collect();
        }
        let add = |row: &mut Vec<f32>, other: &[f32]| row.iter_mut().zip(other).for_each(|(x, y)| *x += y);
        for (index, op) in program.ops.iter().enumerate() {
            match *op {
                Op::Embed { table, output } => buffers[output.0] = self.embed(table, batch),
                Op::Project { input, norm, matrix, bias, output } => {
                    buffers[output.0] = self.project(norm, matrix, &buffers[input.0]);
                    if let Some(bias) = bias.map(|bias| self.vector(bias)) {
                        buffers[output.0].iter_mut().for_each(|row| add(row, &bias));
                    }
                }
                Op::Gate { input, norm, matrix, output } => {
                    let swiglu = |row: &Vec<f32>| {
                        let (gate, up) = row.split_at(row.len() / 2);
                        gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
                    };
                    operands[output.0] =
                        self.project(norm, matrix, &buffers[input.0]).iter().map(swiglu).collect();
                }
                Op::Attend(ref attend) => {
                    let rows = batch.rows().zip(&buffers[attend.qkv.0]);
                    operands[attend.output.0] =
                        rows.map(|(row, qkv)| self.attend(program, index, attend, row, qkv)).collect();
                }
                Op::Accumulate { input, matrix, residual } => {
                    let products = self.multiply(matrix, &operands[input.0]);
                    buffers[residual.0]
                        .iter_mut()
                        .zip(products)
                        .for_each(|(row, product)| add(row, &product));
                }
                Op::Sample { input, norm, matrix } => {
                    for draw in batch.draws() {
                        match draw.sample(&self.project(norm, matrix, &buffers[input.0][draw.row..][..1])[0])
                        {
                            Ok(sampled) => {
                                self.last_sampled[draw.slot] = sampled.token;
                                self.output.sampled.push(sampled);
                            }
                            Err(fault) => self.report(fault),
                        }
                    }
                }
            }
        }
        self.output.rows = program.output.map(|buffer| buffers[buffer.0].concat()).unwrap_or_default();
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

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        self.last_sampled = vec![0; limits.slots];
        self.program = Some(program);
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32]) -> Result<()> {
        let program = self.program.clone().ok_or_else(|| Error::BadStep("no program is prepared".into()))?;
        program.check_input(batch.row_count(), input)?;
        self.run(&program, batch, input);
        Ok(())
    }

    fn collect(&mut self) -> Result<Output> {
        Ok(std::mem::take(&mut self.output))
    }

    fn kernels(&self) -> Vec<String> {
        vec!["reference".into()]
    }

    #[cfg(test)]
    fn corrupt(&mut self, target: crate::conformance::Target) {
        use crate::conformance::Target;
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
            Target::Keys { page } | Target::Values { page } => {
                let op = self.program.as_ref().unwrap().ops.iter().position(|op| matches!(op, Op::Attend(_)));
                let entry = &mut self.cache.get_mut(&(op.unwrap(), page, 0)).unwrap().0;
                let index = if matches!(target, Target::Keys { .. }) { 0 } else { entry.len() / 2 };
                entry[index] = f16::from_bits(entry[index].to_bits() ^ 1);
            }
        }
    }

    /// Safe Rust cannot write outside a buffer.
    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        true
    }
}
