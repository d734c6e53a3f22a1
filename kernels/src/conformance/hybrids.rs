//! The cases for Gated DeltaNet and for experts.

use tandem_model::{Delta, Format};
use tandem_step::Phase::{Decode, Prefill};

use super::cases::ragged;
use super::rig::{Builder, Pair, span};
use super::{Subject, random};
use crate::{Buffer, ExpertSet, Matrix, Mixture, Norm, Op, Parts, Recur};

pub(super) fn recur(b: &mut Builder, heads: Delta) -> Recur {
    let taps: Vec<f32> =
        random::values(&mut b.rng, Delta::TAPS * heads.channels()).iter().map(|tap| tap / 2.0).collect();
    // From a memory of hundreds of rows down to hardly any.
    let rates: Vec<f32> = (0..heads.value_heads).map(|head| -0.002 * 5f32.powi(head as i32 % 6)).collect();
    Recur {
        name: "state".into(),
        input: b.program.buffer(Recur::columns(heads)[3]),
        heads,
        convolution: b.backend.load_vector("convolution", &taps).unwrap(),
        rate: b.backend.load_vector("rate", &rates).unwrap(),
        bias: b.vector("bias", heads.value_heads, 0.5),
        norm: b.norm("head norm", Delta::HEAD_DIM),
        output: b.program.operand(heads.value_heads * Delta::HEAD_DIM),
    }
}

pub fn recurs_over_slots(subject: &Subject) {
    for (key_heads, value_heads, tiled) in [(2, 6, false), (2, 6, true), (1, 1, false)] {
        let heads = Delta { key_heads, value_heads, tiled };
        let build = |b: &mut Builder| {
            let recur = recur(b, heads);
            b.alone(recur.input, Op::Recur(recur.clone()), recur.output);
        };
        let mut pair = Pair::new(subject, format!("{heads:?}"), &[], 141, 12, build);
        pair.check(Prefill, &[span(0, 0..141)]);
        // Chunks that are shorter than the convolution.
        pair.check(Prefill, &[span(15, 0..1), span(0, 141..143), span(2, 0..67)]);
        pair.check(Prefill, &[span(0, 143..144), span(15, 1..3)]);
        pair.check(Decode, &[span(0, 144..145)]);
        pair.check(Decode, &[span(2, 67..68), span(15, 3..4), span(0, 145..146)]);
        pair.check(Decode, &[span(2, 68..70), span(0, 146..159)]);
        // Slots that are used again start afresh.
        pair.check(Prefill, &[span(0, 0..5), span(2, 70..103)]);
        pair.check(Decode, &[span(0, 5..6), span(15, 0..2)]);
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub hidden: usize,
    pub count: usize,
    pub used: usize,
    /// The formats of gate, up and down, and the width.
    pub routed: ([Format; 3], usize),
    pub shared: Option<([Format; 3], usize)>,
}

pub(super) fn mixture(b: &mut Builder, shape: Shape, residual: Buffer, norm: Norm, router: Matrix) -> Op {
    let Shape { hidden, count, used, routed, shared } = shape;
    let layout = match shared {
        None => vec![(routed, 0..count, 0..used)],
        Some(shared) if shared == routed => vec![(routed, 0..count + 1, 0..used + 1)],
        Some(shared) => vec![(routed, 0..count, 0..used), (shared, count..count + 1, used..used + 1)],
    };
    let sets = layout.into_iter().map(|(([gate, up, down], width), experts, choices)| {
        let pairs: Vec<_> =
            experts.clone().map(|_| [gate, up].map(|format| b.tensor(format, width, hidden))).collect();
        let downs: Vec<_> = experts.clone().map(|_| b.tensor(down, hidden, width)).collect();
        let gate_up = b.backend.load_matrix("gates", Parts::GatedExperts(&pairs)).unwrap();
        ExpertSet {
            gate_up,
            down: b.backend.load_matrix("downs", Parts::Experts(&downs)).unwrap(),
            experts,
            choices,
        }
    });
    Op::Mixture(Mixture { residual, norm, router, count, used, sets: sets.collect() })
}

/// The router copies the first inputs, which are spaced so that rounding cannot change a row's choices.
/// Experts are favoured in the order of their numbers by `skew`, so that some get many rows and some none.
fn check_mixture(subject: &Subject, shape: Shape, skew: f32, rows: usize) {
    let build = |b: &mut Builder| {
        let (residual, weight) = (
            b.program.buffer(shape.hidden),
            b.backend.load_vector("norm", &vec![1.0; shape.hidden]).unwrap(),
        );
        let mut router = vec![random::selector(shape.count, shape.hidden, 0)];
        if shape.shared.is_some() {
            router = vec![
                router.remove(0).padded(Parts::ALIGNMENT),
                random::selector(1, shape.hidden, shape.count),
            ];
        }
        let router = b.backend.load_matrix("router", Parts::Stacked(&router)).unwrap();
        let op = mixture(b, shape, residual, Norm { weight, epsilon: 1e-5 }, router);
        b.program.ops.push(op);
        (b.program.input, b.program.output) = (Some(residual), Some(residual));
    };
    let formats = [shape.routed.0, shape.shared.unwrap_or(shape.routed).0].concat();
    let mut pair = Pair::new(subject, format!("{shape:?}"), &formats, rows, 8, build);
    pair.change = Box::new(move |input| {
        for row in input.chunks_mut(shape.hidden) {
            let (mut order, liking): (Vec<usize>, _) =
                ((0..shape.count).collect(), |expert: usize| row[expert] - skew * expert as f32);
            order.sort_by(|&a, &b| liking(a).total_cmp(&liking(b)));
            for (rank, expert) in order.into_iter().enumerate() {
                row[expert] = 4.0 * rank as f32 / shape.count as f32 - 2.0;
            }
            // Small, so that the experts' results are most of the output.
            row.iter_mut().for_each(|value| *value /= 8.0);
        }
    });
    pair.check_sizes(rows);
}

pub fn mixes_experts(subject: &Subject) {
    use Format::*;
    let (plain, other) = (([Q4_K, Q4_K, Q6_K], 256), ([Q8_0; 3], 96));
    check_mixture(
        subject,
        Shape { hidden: 512, count: 8, used: 2, routed: ([Q4_K; 3], 512), shared: None },
        0.7,
        277,
    );
    check_mixture(
        subject,
        Shape { hidden: 256, count: 5, used: 3, routed: plain, shared: Some(plain) },
        0.0,
        131,
    );
    check_mixture(
        subject,
        Shape { hidden: 256, count: 17, used: 1, routed: ([Q4_K, Q5_K, F16], 96), shared: Some(other) },
        0.2,
        131,
    );
    check_mixture(
        subject,
        Shape { hidden: 288, count: 256, used: 8, routed: ([Q5_0; 3], 32), shared: Some(other) },
        0.02,
        131,
    );
    check_mixture(
        subject,
        Shape { hidden: 96, count: 32, used: 16, routed: ([BF16; 3], 160), shared: None },
        0.0,
        71,
    );
    let (routed, shared) = ((plain.0, 2048), Some(([Q4_K; 3], 4096)));
    check_mixture(subject, Shape { hidden: 256, count: 5, used: 3, routed, shared }, 0.0, 67);
    // The size of a real expert, which a backend may round more coarsely than the small ones above.
    check_mixture(
        subject,
        Shape { hidden: 1024, count: 6, used: 4, routed: (plain.0, 512), shared: None },
        0.3,
        97,
    );
}

pub fn mixes_experts_of_every_format(subject: &Subject) {
    for &format in Format::ALL {
        let (hidden, width) = (ragged(format).next_multiple_of(32), format.block_values().max(32));
        let shape = Shape { hidden, count: 3, used: 2, routed: ([format; 3], width), shared: None };
        check_mixture(subject, shape, 0.0, 67);
    }
}
