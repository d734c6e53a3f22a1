//! A backend that damages the one inside it, as a test's plot says.

use std::sync::{Arc, Mutex};

use half::{bf16, f16};
use tandem_kernels::{
    Backend, Batch, Damage, Matrix, Op, Output, Parts, Peers, Program, Result, Tap, Target, Vector,
};
use tandem_model::{Format, Tensor};
use tandem_step::{DECODE_ROWS, Limits, Phase};

/// How much a wrong kernel's results are too large.
const WRONG: f32 = 1.05;

type Action = Box<dyn FnMut(&mut Scene) + Send>;

/// What is done before each step. Clones share it, and it outlives a reload.
#[derive(Clone, Default)]
pub struct Plot {
    pub action: Arc<Mutex<Option<Action>>>,
    /// Makes the twins that wrong kernels read, and by default is [`too_large`].
    pub twin: Option<fn(&Tensor) -> Tensor>,
    /// The device claims to take up plain kernels, and goes on as it was.
    pub stubborn: bool,
    /// Is called while each matrix is loaded.
    pub on_load: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Plot {
    pub fn set(&self, action: impl FnMut(&mut Scene) + Send + 'static) {
        *self.action.lock().unwrap() = Some(Box::new(action));
    }

    pub fn wrap(&self, device: Box<dyn Backend>) -> Box<dyn Backend> {
        let (ops, matrices, vectors, broken, misdraws) = Default::default();
        Box::new(Saboteur {
            plot: self.clone(),
            victim: Victim { device, ops, matrices, vectors, broken, misdraws },
        })
    }
}

/// A step that is about to run.
pub struct Scene<'a> {
    pub batch: &'a Batch<'a>,
    pub input: &'a mut [f32],
    pub victim: &'a mut Victim,
}

impl Scene<'_> {
    /// The position after the last of the sequence that reaches furthest.
    pub fn depth(&self) -> usize {
        let ends =
            self.batch.sequences().map(|(_, sequence, _)| sequence.start as usize + sequence.tokens.len());
        ends.max().unwrap()
    }

    pub fn rows(&self) -> usize {
        self.batch.sequences().map(|(_, sequence, _)| sequence.tokens.len()).sum()
    }
}

pub struct Victim {
    pub device: Box<dyn Backend>,
    pub ops: Vec<Op>,
    /// Each with its twin.
    pub matrices: Vec<[Matrix; 2]>,
    pub vectors: Vec<[Vector; 2]>,
    /// The operations that read twins now.
    broken: Vec<(usize, Phase)>,
    /// Each drawn token becomes its neighbour in the vocabulary.
    pub misdraws: bool,
}

fn twin_of<T: Copy + PartialEq>(pairs: &[[T; 2]], own: &mut T) {
    *own = pairs.iter().find(|pair| pair[0] == *own).unwrap()[1];
}

impl Victim {
    pub fn flip(&mut self, target: Target, bit: u64) {
        self.device.damage(Damage::Flip { target, bit });
    }

    /// The operations that `is` picks.
    pub fn find(&self, is: impl Fn(&Op) -> bool) -> Vec<usize> {
        (0..self.ops.len()).filter(|&op| is(&self.ops[op])).collect()
    }

    /// The operations that run the kernel `name` on some number of rows.
    pub fn users(&self, name: &str, phase: Phase) -> Vec<usize> {
        let uses =
            |&op: &usize| (1..=DECODE_ROWS + 1).any(|rows| self.device.kernel(op, phase, rows) == name);
        (0..self.ops.len()).filter(uses).collect()
    }

    /// Makes the fast kernels of these operations wrong, or right again.
    pub fn set_wrong(&mut self, ops: &[usize], phase: Phase, wrong: bool) {
        for &op in ops.iter().filter(|&&op| self.broken.contains(&(op, phase)) != wrong).collect::<Vec<_>>() {
            let with = if wrong { self.wrong(op) } else { self.ops[op].clone() };
            self.device.damage(Damage::Replace { op, phase, with });
            self.broken.retain(|&broken| broken != (op, phase));
            self.broken.extend(wrong.then_some((op, phase)));
        }
    }

    fn wrong(&self, op: usize) -> Op {
        let mut op = self.ops[op].clone();
        match &mut op {
            Op::Embed { table: matrix, .. }
            | Op::Project { matrix, .. }
            | Op::Gate { matrix, .. }
            | Op::Accumulate { matrix, .. }
            | Op::Sample { matrix, .. } => twin_of(&self.matrices, matrix),
            Op::Mixture(mixture) => {
                mixture.sets.iter_mut().for_each(|set| twin_of(&self.matrices, &mut set.down))
            }
            // It takes this much to move the results by 5%.
            Op::Attend(attend) => attend.scale *= 1.15,
            Op::Recur(recur) => twin_of(&self.vectors, &mut recur.norm.weight),
            Op::Sum { .. } => (),
        }
        op
    }
}

/// With `change` applied to each block.
pub fn changed(tensor: &Tensor, change: impl Fn(&mut [u8])) -> Tensor {
    let mut bytes = tensor.bytes().to_vec();
    bytes.chunks_mut(tensor.format().block_bytes()).for_each(change);
    Tensor::new(tensor.format(), tensor.rows(), tensor.columns(), bytes).unwrap()
}

fn too_large(tensor: &Tensor) -> Tensor {
    fn scale<const N: usize>(block: &mut [u8], at: usize, change: fn([u8; N]) -> [u8; N]) {
        let field = block[at..].first_chunk_mut().unwrap();
        *field = change(*field);
    }
    let half = |bytes| f16::from_f32(f16::from_le_bytes(bytes).to_f32() * WRONG).to_le_bytes();
    changed(tensor, |block| match tensor.format() {
        Format::F32 | Format::FP8 => {
            scale(block, 0, |bytes| (f32::from_le_bytes(bytes) * WRONG).to_le_bytes())
        }
        Format::BF16 => {
            scale(block, 0, |bytes| bf16::from_f32(bf16::from_le_bytes(bytes).to_f32() * WRONG).to_le_bytes())
        }
        Format::Q4_K => [0, 2].into_iter().for_each(|at| scale(block, at, half)),
        Format::Q6_K => scale(block, 208, half),
        other => panic!("no twin is made of {other}"),
    })
}

struct Saboteur {
    plot: Plot,
    victim: Victim,
}

impl Backend for Saboteur {
    fn load_matrix(&mut self, name: &str, parts: Parts) -> Result<Matrix> {
        let twins: Vec<Tensor> = parts.tensors().iter().map(self.plot.twin.unwrap_or(too_large)).collect();
        let pair;
        let twin = match parts {
            Parts::Stacked(_) => Parts::Stacked(&twins),
            Parts::Gated([gate, _]) => {
                pair = [gate.clone(), twins[1].clone()];
                Parts::Gated(&pair)
            }
            Parts::Experts(_) => Parts::Experts(&twins),
            Parts::GatedExperts(_) => Parts::GatedExperts(twins.as_chunks().0),
        };
        self.plot.on_load.iter().for_each(|on_load| on_load());
        let Victim { device, matrices, .. } = &mut self.victim;
        Ok(matrices.push_mut([device.load_matrix(name, parts)?, device.load_matrix(name, twin)?])[0])
    }

    fn load_vector(&mut self, name: &str, values: &[f32]) -> Result<Vector> {
        let twin: Vec<f32> = values.iter().map(|value| value * WRONG).collect();
        let Victim { device, vectors, .. } = &mut self.victim;
        Ok(vectors.push_mut([device.load_vector(name, values)?, device.load_vector(name, &twin)?])[0])
    }

    fn join(&mut self, peers: Box<dyn Peers>) -> Result<()> {
        self.victim.device.join(peers)
    }

    fn prepare(&mut self, program: Program, limits: Limits) -> Result<()> {
        self.victim.ops.clone_from(&program.ops);
        self.victim.device.prepare(program, limits)
    }

    fn submit(&mut self, batch: &Batch, input: &[f32], taps: &[Tap]) -> Result<()> {
        let mut input = input.to_vec();
        if let Some(action) = &mut *self.plot.action.lock().unwrap() {
            action(&mut Scene { batch, input: &mut input, victim: &mut self.victim });
        }
        self.victim.device.submit(batch, &input, taps)
    }

    fn collect(&mut self) -> Result<Output> {
        let mut output = self.victim.device.collect()?;
        output.sampled.iter_mut().for_each(|sampled| sampled.token ^= u32::from(self.victim.misdraws));
        Ok(output)
    }

    fn queue_depth(&self) -> usize {
        self.victim.device.queue_depth()
    }

    fn kernels(&self) -> Vec<String> {
        self.victim.device.kernels()
    }

    fn kernel(&self, op: usize, phase: Phase, rows: usize) -> String {
        self.victim.device.kernel(op, phase, rows)
    }

    fn use_plain(&mut self, ops: &[usize], phase: Phase) -> Result<()> {
        if self.plot.stubborn { Ok(()) } else { self.victim.device.use_plain(ops, phase) }
    }

    fn rounds_to_bytes(&self) -> bool {
        self.victim.device.rounds_to_bytes()
    }

    fn allocated(&self) -> u64 {
        self.victim.device.allocated()
    }

    fn damage(&mut self, damage: Damage) {
        self.victim.device.damage(damage);
    }
}
