//! The forward pass: the one place where a model's layers become a backend's operations.

use std::ops::Range;

use tandem_kernels::{Attend, Backend, Buffer, Heads, Matrix, Norm, Op, Operand, Parts, Program, Vector};
use tandem_model::{Attention, FeedForward, Layer, Mixer, ModelSpec, Tensor};

use crate::Result;

/// Loads what `layers` need into `backend`, asking `fetch` for each tensor once, and returns their pass.
/// It starts from tokens if it has the first layer, and ends in a drawn token if it has the last.
pub fn build_program(
    backend: &mut dyn Backend,
    spec: &ModelSpec,
    layers: Range<usize>,
    fetch: &mut dyn FnMut(&str) -> Result<Tensor>,
) -> Result<Program> {
    let mut program = Program::new(spec.rope.clone());
    let residual = program.buffer(spec.hidden);
    let mut pass =
        Pass { backend, fetch, spec, program, residual, buffers: Vec::new(), operands: Vec::new() };

    let table = (layers.start == 0).then(|| pass.matrix(&[ModelSpec::EMBEDDING.into()])).transpose()?;
    match table {
        Some(table) => pass.program.ops.push(Op::Embed { table, output: residual }),
        None => pass.program.input = Some(residual),
    }
    for index in layers.clone() {
        let name = |part: &str| Layer::tensor_name(index, part);
        match spec.layers[index].mixer {
            Mixer::Attention(attention) => pass.attention(&name, attention)?,
        }
        match spec.layers[index].feed_forward {
            FeedForward::Dense { width } => pass.dense(&name, width)?,
        }
    }
    if layers.end == spec.layers.len() {
        let norm = pass.norm(ModelSpec::HEAD_NORM)?;
        let matrix = table.filter(|_| spec.tied).map_or_else(|| pass.matrix(&[spec.head().into()]), Ok)?;
        pass.program.ops.push(Op::Sample { input: residual, norm, matrix });
    } else {
        pass.program.output = Some(residual);
    }
    Ok(pass.program)
}

/// Gives the full name of one of a layer's tensors.
type Names<'a> = &'a dyn Fn(&str) -> String;

struct Pass<'a> {
    backend: &'a mut dyn Backend,
    fetch: &'a mut dyn FnMut(&str) -> Result<Tensor>,
    spec: &'a ModelSpec,
    program: Program,
    residual: Buffer,
    /// Scratch by width. Each block is done with its scratch before the next begins, so they share it.
    buffers: Vec<(usize, Buffer)>,
    operands: Vec<(usize, Operand)>,
}

fn reuse<T: Copy>(made: &mut Vec<(usize, T)>, width: usize, make: impl FnOnce() -> T) -> T {
    made.iter()
        .find(|made| made.0 == width)
        .map(|made| made.1)
        .unwrap_or_else(|| made.push_mut((width, make())).1)
}

impl Pass<'_> {
    fn buffer(&mut self, width: usize) -> Buffer {
        reuse(&mut self.buffers, width, || self.program.buffer(width))
    }

    fn operand(&mut self, width: usize) -> Operand {
        reuse(&mut self.operands, width, || self.program.operand(width))
    }

    fn tensors(&mut self, names: &[String]) -> Result<Vec<Tensor>> {
        names.iter().map(|name| (self.fetch)(name)).collect()
    }

    fn matrix(&mut self, names: &[String]) -> Result<Matrix> {
        let tensors = self.tensors(names)?;
        Ok(self.backend.load_matrix(&names.join(" + "), Parts::Stacked(&tensors))?)
    }

    fn gated(&mut self, names: [String; 2]) -> Result<Matrix> {
        let tensors = [(self.fetch)(&names[0])?, (self.fetch)(&names[1])?];
        Ok(self.backend.load_matrix(&names.join(" + "), Parts::Gated(&tensors))?)
    }

    fn vector(&mut self, names: &[String]) -> Result<Vector> {
        let values: Vec<f32> = self.tensors(names)?.iter().flat_map(Tensor::decode).collect();
        Ok(self.backend.load_vector(&names.join(" + "), &values)?)
    }

    fn norm(&mut self, name: &str) -> Result<Norm> {
        Ok(Norm { weight: self.vector(&[name.into()])?, epsilon: self.spec.norm_epsilon })
    }

    fn accumulate(&mut self, input: Operand, name: String) -> Result<()> {
        let matrix = self.matrix(&[name])?;
        self.program.ops.push(Op::Accumulate { input, matrix, residual: self.residual });
        Ok(())
    }

    fn attention(&mut self, name: Names, attention: Attention) -> Result<()> {
        let heads = Heads { queries: attention.heads, kv: attention.kv_heads, size: attention.head_dim };
        let qkv = self.buffer((heads.queries + 2 * heads.kv) * heads.size);
        let output = self.operand(heads.queries * heads.size);
        let norm = self.norm(&name("attn_norm.weight"))?;
        let matrix = self.matrix(&["attn_q.weight", "attn_k.weight", "attn_v.weight"].map(name))?;
        let bias =
            attention.bias.then(|| self.vector(&["attn_q.bias", "attn_k.bias", "attn_v.bias"].map(name)));
        let norms = match attention.head_norms {
            true => Some([self.norm(&name("attn_q_norm.weight"))?, self.norm(&name("attn_k_norm.weight"))?]),
            false => None,
        };
        self.program.ops.push(Op::Project {
            input: self.residual,
            norm,
            matrix,
            bias: bias.transpose()?,
            output: qkv,
        });
        self.program.ops.push(Op::Attend(Attend { name: name("attn"), qkv, heads, norms, output }));
        self.accumulate(output, name("attn_output.weight"))
    }

    fn dense(&mut self, name: Names, width: usize) -> Result<()> {
        let (output, norm) = (self.operand(width), self.norm(&name("ffn_norm.weight"))?);
        let matrix = self.gated(["ffn_gate.weight", "ffn_up.weight"].map(name))?;
        self.program.ops.push(Op::Gate { input: self.residual, norm, matrix, output });
        self.accumulate(output, name("ffn_down.weight"))
    }
}
