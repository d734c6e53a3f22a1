//! The forward pass: the one place where a model's layers become a backend's operations.
//!
//! The residual is kept divided by the model's `residual_scale`, so that blocks add to it unscaled. Only norms
//! read it, and to them that changes nothing but the epsilon.

use std::collections::HashMap;

use tandem_kernels::{
    Attend, Backend, Buffer, ExpertSet, Heads, Matrix, Mixture, Norm, Op, Operand, Parts, Program, Recur,
    Vector,
};
use tandem_model::{Attention, Delta, Experts, FeedForward, Layer, Mixer, ModelSpec, Piece, Shard, Tensor};
use tandem_step::KvType;

use crate::{Error, Result};

/// Loads `shard` into `backend`, asking `fetch` for each of its pieces once, and returns its pass.
/// It starts from tokens if it has the first layer, and ends in a drawn token if it has the last.
pub fn build_program(
    backend: &mut dyn Backend,
    shard: &Shard,
    kv: KvType,
    fetch: &mut dyn FnMut(&Piece) -> Result<Tensor>,
) -> Result<Program> {
    let spec = &shard.spec;
    let mut program = Program::new(spec.rope.clone());
    let residual = program.buffer(spec.hidden);
    let pieces = shard.pieces().into_iter().map(|piece| (piece.name.clone(), piece)).collect();
    let (buffers, operands) = (Vec::new(), Vec::new());
    let mut pass = Pass { backend, fetch, shard, pieces, kv, program, residual, buffers, operands };

    let table = shard.embedding().map(|piece| pass.table(&piece)).transpose()?;
    match table {
        Some(table) => pass.program.ops.push(Op::Embed {
            table,
            scale: spec.embedding_scale / spec.residual_scale,
            output: residual,
        }),
        None => pass.program.input = (shard.rank == 0).then_some(residual),
    }
    let mut sums = shard.sums.iter().copied();
    pass.sum("input".into(), sums.next());
    for (index, mixer, feed_forward) in shard.blocks() {
        let name = |part: &str| Layer::tensor_name(index, part);
        match mixer {
            Some(Mixer::Attention(attention)) => pass.attention(&name, attention)?,
            Some(Mixer::Delta(heads)) => pass.delta(&name, heads)?,
            None => (),
        }
        pass.sum(name("mixer"), sums.next());
        match feed_forward {
            Some(FeedForward::Dense { width }) => pass.dense(&name, width)?,
            Some(FeedForward::Experts(experts)) => pass.experts(&name, experts)?,
            None => (),
        }
        pass.sum(name("ffn"), sums.next());
    }
    if let Some(head) = shard.head() {
        let norm = pass.residual_norm(ModelSpec::HEAD_NORM, spec.logit_scale)?;
        let tied = table.filter(|_| shard.embedding().as_ref() == Some(&head));
        let matrix = tied.map_or_else(|| pass.table(&head), Ok)?;
        pass.program.ops.push(Op::Sample { input: residual, norm, matrix });
        pass.program.vocabulary_shares = shard.vocabulary_shares.clone();
    } else if shard.rank == 0 {
        pass.program.output = Some(residual);
    }
    Ok(pass.program)
}

/// Gives the full name of one of a layer's tensors.
type Names<'a> = &'a dyn Fn(&str) -> String;

struct Pass<'a> {
    backend: &'a mut dyn Backend,
    fetch: &'a mut dyn FnMut(&Piece) -> Result<Tensor>,
    shard: &'a Shard,
    /// By their tensors' names.
    pieces: HashMap<String, Piece>,
    kv: KvType,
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

    fn tensor(&mut self, name: &str) -> Result<Tensor> {
        let piece = self.pieces.get(name).ok_or_else(|| Error::Other(format!("the shard lacks {name}")))?;
        (self.fetch)(piece)
    }

    fn tensors(&mut self, names: &[String]) -> Result<Vec<Tensor>> {
        names.iter().map(|name| self.tensor(name)).collect()
    }

    /// The embedding or the output head, which may be two cuts of one tensor.
    fn table(&mut self, piece: &Piece) -> Result<Matrix> {
        Ok(self.backend.load_matrix(&piece.name, Parts::Stacked(&[(self.fetch)(piece)?]))?)
    }

    fn sum(&mut self, name: String, needed: Option<bool>) {
        if needed == Some(true) {
            self.program.ops.push(Op::Sum { name, residual: self.residual });
        }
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
        Ok(Norm { weight: self.vector(&[name])?, epsilon: self.shard.spec.norm_epsilon })
    }

    fn residual_norm(&mut self, name: &str, scale: f32) -> Result<Norm> {
        let epsilon = self.shard.spec.norm_epsilon / self.shard.spec.residual_scale.powi(2);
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
            kv: self.kv,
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
        let tensors = [self.tensor(&names[0])?, self.tensor(&names[1])?];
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
