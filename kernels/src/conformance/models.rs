//! The small models that most cases share, since a device may compile each new shape.

use tandem_model::{Delta, Format, Rope};
use tandem_step::{KvType, Phase, Sampling};

use super::hybrids::{Shape, mixture, recur};
use super::rig::{Builder, VOCAB};
use crate::{Attend, Heads, Op};

pub const HIDDEN: usize = 256;
pub const SCORED: Sampling = Sampling { logprobs: Some(5), ..Sampling::GREEDY };

pub type Model<'a> = &'a dyn Fn(&mut Builder);

/// Two layers with a tied head. The table is matrix 0, and the first layer's follow in order of use.
pub fn model(b: &mut Builder) {
    let (hidden, width, heads) = (HIDDEN, 512, Heads { queries: 4, kv: 2, size: 64 });
    b.program.rope = Rope::new(10_000.0, heads.size);
    let (residual, qkv) = (b.program.buffer(hidden), b.program.buffer(512));
    let (attended, gated) = (b.program.operand(hidden), b.program.operand(width));
    let table = b.stacked("table", &[(Format::Q6_K, VOCAB)], hidden);
    b.program.ops.push(Op::Embed { table, scale: 1.0, output: residual });
    for (format, layer) in [(Format::Q4_K, "first"), (Format::BF16, "second")] {
        let name = |part: &str| format!("{layer} {part}");
        let (norm, bias) = (b.norm("norm", hidden), Some(b.vector("bias", 512, 0.1)));
        let matrix = b.stacked(&name("qkv"), &[(format, 256), (format, 128), (Format::Q8_0, 128)], hidden);
        let norms = Some([b.norm("query norm", 64), b.norm("key norm", 64)]);
        let ops = [
            Op::Project { input: residual, norm, matrix, bias, output: qkv },
            Op::Attend(Attend {
                kv: KvType::F16,
                name: name("cache"),
                qkv,
                heads,
                norms,
                scale: 0.125,
                gated: false,
                output: attended,
            }),
            Op::Accumulate {
                input: attended,
                matrix: b.stacked(&name("output"), &[(format, hidden)], hidden),
                residual,
            },
            Op::Gate {
                input: residual,
                norm,
                matrix: b.gated(&name("gate"), [format; 2], width, hidden),
                output: gated,
            },
            Op::Accumulate {
                input: gated,
                matrix: b.stacked(&name("down"), &[(format, hidden)], width),
                residual,
            },
        ];
        b.program.ops.extend(ops);
    }
    let norm = b.norm("head norm", hidden);
    b.program.ops.push(Op::Sample { input: residual, norm, matrix: table });
    b.program.output = Some(residual);
}

pub fn q8_model(b: &mut Builder) {
    model(b);
    for op in &mut b.program.ops {
        if let Op::Attend(attend) = op {
            attend.kv = KvType::Q8;
        }
    }
}

/// DeltaNet and then experts, with a tied head. Every row uses all of the first mixture's experts.
pub fn hybrid(b: &mut Builder) {
    use Format::*;
    let (hidden, heads) = (HIDDEN, Delta { key_heads: 1, value_heads: 3, tiled: true });
    let (residual, recur) = (b.program.buffer(hidden), recur(b, heads));
    let (table, norm) = (b.stacked("table", &[(Q6_K, VOCAB)], hidden), b.norm("norm", hidden));
    let matrix = b.stacked("unmixed", &[(Q5_K, heads.channels()), (Q4_K, 384), (F32, 16), (Q8_0, 3)], hidden);
    let output = b.stacked("mixed", &[(Q5_0, hidden)], 384);
    b.program.ops.push(Op::Embed { table, scale: 16.0, output: residual });
    b.program.ops.push(Op::Project { input: residual, norm, matrix, bias: None, output: recur.input });
    b.program.ops.push(Op::Recur(recur.clone()));
    b.program.ops.push(Op::Accumulate { input: recur.output, matrix: output, residual });
    let routed = ([Q4_K, Q4_K, Q6_K], 256);
    for (count, used, shared) in [(2, 2, ([Q8_0; 3], 64)), (16, 3, routed)] {
        let router = b.stacked("router", &[(F32, 16), (F32, 1)], hidden);
        let op =
            mixture(b, Shape { hidden, count, used, routed, shared: Some(shared) }, residual, norm, router);
        b.program.ops.push(op);
    }
    b.program.ops.push(Op::Sample { input: residual, norm, matrix: table });
    b.program.output = Some(residual);
}

/// With every operation run by plain code in these phases.
pub fn plainly(model: impl Fn(&mut Builder), phases: &[Phase]) -> impl Fn(&mut Builder) {
    move |b| {
        model(b);
        b.plain = phases.to_vec();
    }
}
