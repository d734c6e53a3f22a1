//! The forward pass: the one place where a model's layers become a backend's operations.
//!
//! The residual is kept divided by the model's `residual_scale`, so that blocks add to it unscaled. Only norms
//! read it, and to them that changes nothing but the epsilon.

use std::ops::Range;

use tandem_kernels::{
    Attend, Backend, Buffer, ExpertSet, Heads, Matrix, Mixture, Norm, Op, Operand, Parts, Program, Recur,
    Vector,
};
use tandem_model::{Attention, Delta, Experts, FeedForward, Layer, Mixer, ModelSpec, Tensor};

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
        Some(table) => pass.program.ops.push(Op::Embed {
            table,
            scale: spec.embedding_scale / spec.residual_scale,
            output: residual,
        }),
        None => pass.program.input = Some(residual),
    }
    for index in layers.clone() {
        let name = |part: &str| Layer::tensor_name(index, part);
        match spec.layers[index].mixer {
            Mixer::Attention(attention) => pass.attention(&name, attention)?,
            Mixer::Delta(heads) => pass.delta(&name, heads)?,
        }
        match spec.layers[index].feed_forward {
            FeedForward::Dense { width } => pass.dense(&name, width)?,
            FeedForward::Experts(experts) => pass.experts(&name, experts)?,
        }
    }
    if layers.end == spec.layers.len() {
        let norm = pass.residual_norm(ModelSpec::HEAD_NORM, spec.logit_scale)?;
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
        let mut tensors = self.tensors(names)?;
        for tensor in tensors.iter_mut().rev().skip(1) {
            *tensor = tensor.clone().padded(Parts::ALIGNMENT);
        }
        Ok(self.backend.load_matrix(&names.join(" + "), Parts::Stacked(&tensors))?)
    }

    fn vector(&mut self, names: &[String]) -> Result<Vector> {
        self.scaled_vector(names, 1.0)
    }

    fn scaled_vector(&mut self, names: &[String], scale: f32) -> Result<Vector> {
        let values: Vec<f32> =
            self.tensors(names)?.iter().flat_map(Tensor::decode).map(|value| value * scale).collect();
        Ok(self.backend.load_vector(&names.join(" + "), &values)?)
    }

    fn head_norm(&mut self, name: String) -> Result<Norm> {
        Ok(Norm { weight: self.vector(&[name])?, epsilon: self.spec.norm_epsilon })
    }

    fn residual_norm(&mut self, name: &str, scale: f32) -> Result<Norm> {
        let epsilon = self.spec.norm_epsilon / self.spec.residual_scale.powi(2);
        Ok(Norm { weight: self.scaled_vector(&[name.into()], scale)?, epsilon })
    }

    /// A mixer's input: the normed residual through all of `parts`.
    fn project(&mut self, name: Names, parts: &[&str], bias: Option<Vector>, width: usize) -> Result<Buffer> {
        let (output, norm) = (self.buffer(width), self.residual_norm(&name("attn_norm.weight"), 1.0)?);
        let matrix =
            self.matrix(&parts.iter().map(|part| name(&format!("{part}.weight"))).collect::<Vec<_>>())?;
        self.program.ops.push(Op::Project { input: self.residual, norm, matrix, bias, output });
        Ok(output)
    }

    fn accumulate(&mut self, input: Operand, name: String) -> Result<()> {
        let matrix = self.matrix(&[name])?;
        self.program.ops.push(Op::Accumulate { input, matrix, residual: self.residual });
        Ok(())
    }

    fn attention(&mut self, name: Names, attention: Attention) -> Result<()> {
        let Attention { heads: queries, kv_heads: kv, head_dim: size, bias, head_norms, gated, scale } =
            attention;
        let bias = bias
            .then(|| self.vector(&["attn_q.bias", "attn_k.bias", "attn_v.bias"].map(name)))
            .transpose()?;
        let parts = &["attn_q", "attn_k", "attn_v", "attn_gate"][..3 + usize::from(gated)];
        let qkv = self.project(name, parts, bias, ((1 + usize::from(gated)) * queries + 2 * kv) * size)?;
        let norms = match head_norms {
            true => Some([
                self.head_norm(name("attn_q_norm.weight"))?,
                self.head_norm(name("attn_k_norm.weight"))?,
            ]),
            false => None,
        };
        let (heads, output) = (Heads { queries, kv, size }, self.operand(queries * size));
        self.program.ops.push(Op::Attend(Attend {
            name: name("attn"),
            qkv,
            heads,
            kv: tandem_step::KvType::F16,
            norms,
            scale,
            gated,
            output,
        }));
        self.accumulate(output, name("attn_output.weight"))
    }

    fn delta(&mut self, name: Names, heads: Delta) -> Result<()> {
        let input = self.project(
            name,
            &["attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"],
            None,
            Recur::columns(heads)[3],
        )?;
        let output = self.operand(heads.value_heads * Delta::HEAD_DIM);
        let [convolution, rate, bias] =
            ["ssm_conv1d.weight", "ssm_a", "ssm_dt.bias"].map(|part| self.vector(&[name(part)]));
        let (convolution, rate, bias, norm) =
            (convolution?, rate?, bias?, self.head_norm(name("ssm_norm.weight"))?);
        self.program.ops.push(Op::Recur(Recur {
            name: name("ssm"),
            input,
            heads,
            convolution,
            rate,
            bias,
            norm,
            output,
        }));
        self.accumulate(output, name("ssm_out.weight"))
    }

    fn dense(&mut self, name: Names, width: usize) -> Result<()> {
        let (output, norm) = (self.operand(width), self.residual_norm(&name("ffn_norm.weight"), 1.0)?);
        let names = ["ffn_gate.weight", "ffn_up.weight"].map(name);
        let tensors = [(self.fetch)(&names[0])?, (self.fetch)(&names[1])?];
        let matrix = self.backend.load_matrix(&names.join(" + "), Parts::Gated(&tensors))?;
        self.program.ops.push(Op::Gate { input: self.residual, norm, matrix, output });
        self.accumulate(output, name("ffn_down.weight"))
    }

    /// The gate, up and down of each of `count` stacked experts.
    fn swiglus(&mut self, name: Names, suffix: &str, count: usize) -> Result<Vec<[Tensor; 3]>> {
        let stacks =
            self.tensors(&["gate", "up", "down"].map(|part| name(&format!("ffn_{part}_{suffix}.weight"))))?;
        let experts =
            stacks[0].split_rows(count).zip(stacks[1].split_rows(count)).zip(stacks[2].split_rows(count));
        Ok(experts.map(|((gate, up), down)| [gate, up, down]).collect())
    }

    fn experts(&mut self, name: Names, Experts { count, used, shared_width, .. }: Experts) -> Result<()> {
        let norm = self.residual_norm(&name("ffn_norm.weight"), 1.0)?;
        let routers = ["ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight"].map(name);
        let router = self.matrix(&routers[..1 + usize::from(shared_width.is_some())])?;
        let mut all = self.swiglus(name, "exps", count)?;
        if shared_width.is_some() {
            all.extend(self.swiglus(name, "shexp", 1)?);
        }
        let kind = |expert: &[Tensor; 3]| expert.each_ref().map(|tensor| (tensor.format(), tensor.rows()));
        let mut sets = Vec::<ExpertSet>::new();
        for (alike, suffix) in all.chunk_by(|a, b| kind(a) == kind(b)).zip(["exps", "shexp"]) {
            let (pairs, downs): (Vec<_>, Vec<_>) =
                alike.iter().cloned().map(|[gate, up, down]| ([gate, up], down)).unzip();
            let (first, first_choice) = sets.last().map_or((0, 0), |set| (set.experts.end, set.choices.end));
            sets.push(ExpertSet {
                gate_up: self
                    .backend
                    .load_matrix(&name(&format!("ffn_gate_up_{suffix}")), Parts::GatedExperts(&pairs))?,
                down: self
                    .backend
                    .load_matrix(&name(&format!("ffn_down_{suffix}")), Parts::Experts(&downs))?,
                experts: first..first + alike.len(),
                choices: first_choice..used + first + alike.len() - count,
            });
        }
        self.program.ops.push(Op::Mixture(Mixture {
            residual: self.residual,
            norm,
            router,
            count,
            used,
            sets,
        }));
        Ok(())
    }
}
