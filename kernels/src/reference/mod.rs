//! The backend that the others are held to. It takes one row at a time, and is meant to be checked by eye.

mod mixers;
mod pass;
pub(crate) mod plain;

use std::collections::{HashMap, HashSet};

use tandem_model::Tensor;
use tandem_step::{Fault, Limits, Phase};

use crate::checksum::checksum;
use crate::{Backend, Batch, Error, Matrix, Norm, Op, Output, Parts, Peers, Program, Result, Tap, Vector};

type Rows = Vec<Vec<f32>>;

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
    /// A token's key and value for each head, and their checksum; by operation, page and place in the page.
    cache: HashMap<(usize, u32, usize), (Vec<f32>, u32)>,
    /// Each head's state, and their checksum; by operation and slot.
    states: HashMap<(usize, u32), (Vec<f32>, u32)>,
    last_sampled: Vec<u32>,
    peers: Option<Box<dyn Peers>>,
    /// What damage has put in place of operations. All code here is plain, so being `plain` only undoes that.
    replaced: HashMap<(usize, Phase), Op>,
    plain: HashSet<(usize, Phase)>,
    output: Output,
}

fn tensors_sum(tensors: &[Tensor]) -> u32 {
    tensors.iter().fold(0, |sum, tensor| sum.wrapping_add(checksum(tensor.bytes())))
}

impl Reference {
    fn ops(&self) -> &[Op] {
        self.program.as_ref().map_or(&[], |program| &program.ops)
    }

    fn mismatch(&mut self, fault: Fault) {
        if self.program.as_ref().is_some_and(|program| program.checked)
            && !self.output.faults.contains(&fault)
        {
            self.output.faults.push(fault);
        }
    }

    fn vector(&mut self, vector: Vector) -> Vec<f32> {
        let Checked { name, value, sum } = &self.vectors[vector.0];
        let values = value.clone();
        if checksum(&values) != *sum {
            self.mismatch(Fault::Weights(name.clone()));
        }
        values
    }

    fn matrix(&mut self, matrix: Matrix) -> Vec<Tensor> {
        let Checked { name, value, sum } = &self.matrices[matrix.0];
        let tensors = value.clone();
        if tensors_sum(&tensors) != *sum {
            self.mismatch(Fault::Weights(name.clone()));
        }
        tensors
    }

    fn normed(&mut self, norm: Norm, x: &[f32]) -> Vec<f32> {
        plain::normed(x, &self.vector(norm.weight), norm.epsilon)
    }

    #[cfg(any(test, feature = "faults"))]
    fn flip(&mut self, target: crate::Target, bit: u64) {
        use plain::Recurrence;

        use crate::Target;
        fn flip<T: bytemuck::Pod>(values: &mut [T], bit: u64) {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
            bytes[(bit / 8) as usize % bytes.len()] ^= 1 << (bit % 8);
        }
        let nth = |n: usize, is: fn(&Op) -> bool| {
            (0..self.ops().len()).filter(|&op| is(&self.ops()[op])).nth(n).expect("the program has it")
        };
        match target {
            Target::Matrix(matrix) => {
                let tensors = &mut self.matrices[matrix.0].value;
                let index = (bit / 8) as usize / tensors[0].bytes().len() % tensors.len();
                let (tensor, mut bytes) = (&tensors[index], tensors[index].bytes().to_vec());
                flip(&mut bytes, bit);
                tensors[index] =
                    Tensor::new(tensor.format(), tensor.rows(), tensor.columns(), bytes).unwrap();
            }
            Target::Vector(vector) => flip(&mut self.vectors[vector.0].value, bit),
            Target::State { state, slot } | Target::History { state, slot } => {
                let op = nth(state, |op| matches!(op, Op::Recur(_)));
                let Some((states, _)) = self.states.get_mut(&(op, slot)) else { return };
                let (history, matrix) = states[..Recurrence::STATE].split_at_mut(Recurrence::HISTORY);
                flip(if matches!(target, Target::History { .. }) { history } else { matrix }, bit);
            }
            Target::Keys { cache, page } | Target::Values { cache, page } => {
                let op = nth(cache, |op| matches!(op, Op::Attend(_)));
                let Op::Attend(crate::Attend { heads, .. }) = self.ops()[op] else { unreachable!() };
                let token = bit as usize / (32 * heads.size) % tandem_step::PAGE_TOKENS;
                let Some((entry, _)) = self.cache.get_mut(&(op, page, token)) else { return };
                let first = if matches!(target, Target::Keys { .. }) { 0 } else { heads.size };
                flip(&mut entry[first..][..heads.size], bit);
            }
        }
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
        if let Some(peers) = &mut self.peers {
            crate::peers::hear(&mut **peers, &[])?;
        }
        self.last_sampled = vec![0; limits.slots];
        self.program = Some(program);
        Ok(())
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()> {
        let program = self.program.clone().ok_or_else(|| Error::BadStep("no program is prepared".into()))?;
        program.check_input(batch.row_count(), input)?;
        self.run(&program, batch, input, taps)
    }

    fn collect(&mut self) -> Result<Output> {
        Ok(std::mem::take(&mut self.output))
    }

    fn kernels(&self) -> Vec<String> {
        vec!["reference".into()]
    }

    fn kernel(&self, op: usize, phase: Phase, _rows: usize) -> String {
        let kind = match self.ops()[op] {
            Op::Embed { .. } => "embed",
            Op::Project { .. } | Op::Gate { .. } | Op::Accumulate { .. } => "product",
            Op::Attend(_) => "attention",
            Op::Recur(_) => "DeltaNet",
            Op::Mixture(_) => "experts",
            Op::Sum { .. } => "sum",
            Op::Sample { .. } => "sample",
        };
        format!("{} {kind}", if self.plain.contains(&(op, phase)) { "plain" } else { "reference" })
    }

    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()> {
        self.plain.extend(ops.iter().map(|&op| (op, phase)));
        Ok(())
    }

    #[cfg(any(test, feature = "faults"))]
    fn damage(&mut self, damage: crate::Damage) {
        match damage {
            crate::Damage::Flip { target, bit } => self.flip(target, bit),
            crate::Damage::Replace { op, phase, with } => drop(self.replaced.insert((op, phase), with)),
        }
    }

    /// Safe Rust cannot write outside a buffer.
    #[cfg(test)]
    fn guards_intact(&mut self) -> bool {
        true
    }
}
