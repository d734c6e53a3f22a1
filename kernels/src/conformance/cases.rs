//! What every backend must do.

use tandem_model::{Format, Rope};
use tandem_step::Phase::{Decode, Prefill};
use tandem_step::{Fault, LAST_SAMPLED, Sampling};

use super::hybrids::hybrid;
pub use super::hybrids::{
    flipped_bits_in_hybrids_are_faults, mixes_experts, mixes_experts_of_every_format, recurs_over_slots,
};
use super::rig::{Builder, Pair, Rig, Span, VOCAB, assert_close, span};
use super::{Subject, reference};
use crate::Target;
use crate::{Attend, Heads, Matrix, Op, Vector};

const ROWS: usize = 277;
const PAGES: usize = 40;
const SCORED: Sampling = Sampling { logprobs: Some(5), ..Sampling::GREEDY };

/// A width that the format allows and that is no multiple of a larger tile.
pub(super) fn ragged(format: Format) -> usize {
    match format.block_values() {
        1 => 301,
        32 => 352,
        block => 3 * block,
    }
}

fn drawing(sampling: Sampling, span: Span) -> Span {
    Span { sampling: Some(sampling), ..span }
}

pub fn embeds_every_format(subject: &Subject) {
    for &format in Format::ALL {
        let build = |b: &mut Builder| {
            let (table, output) =
                (b.stacked("table", &[(format, VOCAB)], ragged(format)), b.program.buffer(ragged(format)));
            b.program.ops.push(Op::Embed { table, scale: 1.5, output });
            b.program.output = Some(output);
        };
        let mut pair = Pair::new(subject, format!("{format}"), &[], ROWS, PAGES, build);
        pair.check_sizes(ROWS);
        pair.check(Decode, &[Span { token: Some(VOCAB as u32 - 1), ..span(0, 0..1) }]);
    }
}

fn check_projection(subject: &Subject, parts: &[(Format, usize)], columns: usize, rows: usize) {
    let width = parts.iter().map(|part| part.1).sum();
    let build = |b: &mut Builder| {
        let (input, output) = (b.program.buffer(columns), b.program.buffer(width));
        let bias = (parts.len() > 1).then(|| b.vector("bias", width, 0.5));
        let op = Op::Project {
            input,
            norm: b.norm("norm", columns),
            matrix: b.stacked("matrix", parts, columns),
            bias,
            output,
        };
        b.program.ops.push(op);
        (b.program.input, b.program.output) = (Some(input), Some(output));
    };
    let formats: Vec<_> = parts.iter().map(|part| part.0).collect();
    Pair::new(subject, format!("{parts:?} x {columns}"), &formats, rows, PAGES, build).check_sizes(rows);
}

pub fn projects_every_format(subject: &Subject) {
    for &format in Format::ALL {
        check_projection(subject, &[(format, 203)], ragged(format), ROWS);
    }
    check_projection(subject, &[(Format::Q4_K, 144), (Format::Q4_K, 48), (Format::Q6_K, 45)], 512, ROWS);
    check_projection(
        subject,
        &[(Format::Q5_0, 80), (Format::BF16, 16), (Format::Q4_1, 32), (Format::Q8_0, 17)],
        96,
        ROWS,
    );
}

pub fn multiplies_wide_matrices(subject: &Subject) {
    check_projection(subject, &[(Format::Q4_K, 77)], 37 * 256, 71);
    check_projection(subject, &[(Format::Q6_K, 9001)], 256, 71);
    check_projection(subject, &[(Format::Q4_K, 4624), (Format::Q6_K, 528)], 1280, 71);
}

pub fn gates_and_accumulates_every_format(subject: &Subject) {
    let mixed = [[Format::Q4_K, Format::Q6_K], [Format::Q8_0, Format::F16]];
    for formats in Format::ALL.iter().map(|&format| [format; 2]).chain(mixed) {
        let hidden = ragged(formats[0]);
        let width = hidden + 2 * formats[0].block_values();
        let build = |b: &mut Builder| {
            let (residual, output) = (b.program.buffer(hidden), b.program.operand(width));
            let (norm, matrix) = (b.norm("norm", hidden), b.gated("gate", formats, width, hidden));
            let down = b.stacked("down", &[(formats[0], hidden)], width);
            b.program.ops.push(Op::Gate { input: residual, norm, matrix, output });
            b.program.ops.push(Op::Accumulate { input: output, matrix: down, residual });
            (b.program.input, b.program.output) = (Some(residual), Some(residual));
        };
        Pair::new(subject, format!("{formats:?}"), &formats, 131, PAGES, build).check_sizes(131);
    }
}

/// Heads with partial rope are gated, as in the models that have them.
fn attention(
    subject: &Subject,
    heads: Heads,
    normed: bool,
    rotary: usize,
    rows: usize,
    pages: usize,
) -> Pair {
    let build = |b: &mut Builder| {
        let (width, gated) = (heads.queries * heads.size, rotary < heads.size);
        b.program.rope = Rope { magnitude: 1.2, ..Rope::new(10_000.0, rotary) };
        let qkv = b.program.buffer((1 + usize::from(gated)) * width + 2 * heads.kv * heads.size);
        let (output, scale) = (b.program.operand(width), 0.9 / (heads.size as f32).sqrt());
        let norms = normed.then(|| [b.norm("query norm", heads.size), b.norm("key norm", heads.size)]);
        b.alone(
            qkv,
            Op::Attend(Attend {
                kv: tandem_step::KvType::F16,
                name: "cache".into(),
                qkv,
                heads,
                norms,
                scale,
                gated,
                output,
            }),
            output,
        );
    };
    Pair::new(subject, format!("{heads:?}"), &[], rows, pages, build)
}

pub fn attends_over_pages(subject: &Subject) {
    let shapes = [
        (9, 3, 64, false, 64),
        (8, 2, 128, true, 128),
        (2, 2, 256, true, 64),
        (7, 1, 80, false, 80),
        (16, 1, 16, true, 16),
    ];
    for (queries, kv, size, normed, rotary) in shapes {
        let mut pair = attention(subject, Heads { queries, kv, size }, normed, rotary, 141, 9);
        pair.check(Prefill, &[span(0, 0..141)]);
        pair.check(Prefill, &[span(1, 0..1), span(0, 141..190), span(2, 0..63)]);
        pair.check(Decode, &[span(0, 190..191)]);
        pair.check(Decode, &[span(2, 63..64), span(1, 1..2), span(0, 191..192)]);
        pair.check(Decode, &[span(0, 192..193), span(2, 64..65)]);
        // Replayed rows that cross into a new page, and then a second turn on pages that hold the first.
        pair.check(Prefill, &[span(1, 2..59)]);
        pair.check(Decode, &[span(1, 59..70), span(0, 193..198)]);
        pair.check(Prefill, &[span(0, 0..5)]);
        pair.check(Prefill, &[span(3, 0..70), span(1, 70..75)]);
        pair.check(Decode, &[span(0, 5..6), span(3, 70..71)]);
    }
}

pub fn attends_at_depth(subject: &Subject) {
    let mut pair = attention(subject, Heads { queries: 2, kv: 1, size: 32 }, false, 32, 1201, 76);
    for start in [0, 1202, 2404, 3606] {
        pair.check(Prefill, &[span(0, start..start + 1201)]);
        pair.check(Decode, &[span(0, start + 1201..start + 1202)]);
    }
    pair.check(Decode, &[span(0, 4808..4823)]);
}

pub fn samples_like_the_reference(subject: &Subject) {
    let plain = Sampling { temperature: 1.0, ..SCORED };
    let settings = [
        Sampling::GREEDY,
        Sampling { logprobs: Some(20), ..plain },
        Sampling { temperature: 2.5, logprobs: None, ..plain },
        Sampling { top_k: 3, temperature: 9.0, logprobs: Some(0), ..plain },
        Sampling { top_k: 400, temperature: 9.0, ..plain },
        Sampling { top_p: 0.6, temperature: 1.5, ..plain },
        Sampling { top_p: 0.05, temperature: 30.0, ..plain },
        Sampling { top_p: 0.9, min_p: 0.01, ..plain },
        Sampling { min_p: 0.2, temperature: 2.0, ..plain },
        Sampling { top_k: 40, top_p: 0.7, min_p: 0.05, temperature: 3.0, ..plain },
    ];
    for vocab in [VOCAB, 40_003] {
        let build = |b: &mut Builder| {
            let (input, weight) = (b.program.buffer(64), b.vector("norm", 64, 3.0));
            let matrix = b.stacked("head", &[(Format::F16, vocab)], 64);
            b.program.ops.push(Op::Sample { input, norm: crate::Norm { weight, epsilon: 1e-5 }, matrix });
            b.program.input = Some(input);
        };
        let mut pair = Pair::new(subject, format!("vocabulary of {vocab}"), &[], 48, 16, build);
        let (mut draws, mut different) = (0, 0);
        for (round, count) in [1, 3, 16, 16, 11, 16, 16, 16, 16].into_iter().enumerate() {
            let (phase, length) = if round % 2 == 0 { (Decode, 1) } else { (Prefill, 3) };
            let spans: Vec<_> = (0..count)
                .map(|slot| {
                    let sampling = Sampling {
                        seed: (round * 16 + slot) as u64,
                        ..settings[(round + slot) % settings.len()]
                    };
                    Span { sampling: (slot != 1).then_some(sampling), ..span(slot as u32, 0..length) }
                })
                .collect();
            let [found, wanted] = pair.check(phase, &spans);
            for (found, wanted) in found.sampled.iter().zip(&wanted.sampled) {
                (draws, different) = (draws + 1, different + usize::from(found.token != wanted.token));
                assert_eq!(found.logprobs.is_some(), wanted.logprobs.is_some());
                let Some((a, b)) = found.logprobs.as_ref().zip(wanted.logprobs.as_ref()) else { continue };
                assert!(
                    found.token != wanted.token || (a.chosen - b.chosen).abs() < 0.01,
                    "{a:?}, not {b:?}"
                );
                assert_eq!(a.top.len(), b.top.len());
                for (rank, &(token, logprob)) in a.top.iter().enumerate() {
                    let same_token = b.top.iter().find(|top| top.0 == token).or(b.top.last()).unwrap();
                    assert!(
                        (logprob - b.top[rank].1).abs() < 0.01 && (logprob - same_token.1).abs() < 0.02,
                        "{a:?}, not {b:?}"
                    );
                }
            }
        }
        // Rounding in the logits may turn a near tie.
        assert!(different <= 2, "{different} of {draws} draws differ");
    }
}

/// Two layers with a tied head. The table is matrix 0, and the first layer's follow in order of use.
fn model(b: &mut Builder) {
    let (hidden, width, heads) = (256, 512, Heads { queries: 4, kv: 2, size: 64 });
    b.program.rope = Rope::new(10_000.0, heads.size);
    let (residual, qkv) = (b.program.buffer(hidden), b.program.buffer(512));
    let (attended, gated) = (b.program.operand(hidden), b.program.operand(width));
    let table = b.stacked("table", &[(Format::Q6_K, VOCAB)], hidden);
    b.program.ops.push(Op::Embed { table, scale: 1.0, output: residual });
    for format in [Format::Q4_K, Format::BF16] {
        let (norm, bias) = (b.norm("norm", hidden), Some(b.vector("bias", 512, 0.1)));
        let matrix = b.stacked("qkv", &[(format, 256), (format, 128), (Format::Q8_0, 128)], hidden);
        let norms = Some([b.norm("query norm", 64), b.norm("key norm", 64)]);
        let ops = [
            Op::Project { input: residual, norm, matrix, bias, output: qkv },
            Op::Attend(Attend {
                kv: tandem_step::KvType::F16,
                name: "cache".into(),
                qkv,
                heads,
                norms,
                scale: 0.125,
                gated: false,
                output: attended,
            }),
            Op::Accumulate {
                input: attended,
                matrix: b.stacked("output", &[(format, hidden)], hidden),
                residual,
            },
            Op::Gate {
                input: residual,
                norm,
                matrix: b.gated("gate", [format; 2], width, hidden),
                output: gated,
            },
            Op::Accumulate { input: gated, matrix: b.stacked("down", &[(format, hidden)], width), residual },
        ];
        b.program.ops.extend(ops);
    }
    let norm = b.norm("head norm", hidden);
    b.program.ops.push(Op::Sample { input: residual, norm, matrix: table });
    b.program.output = Some(residual);
}

pub fn runs_a_model_on_its_own_tokens(subject: &Subject) {
    // Ten roundings in a row, where the other cases have one or two.
    let tolerance = 3.0 * subject.quantized_tolerance;
    let [mut chained, mut fed, mut expected] =
        [subject, subject, &reference()].map(|subject| Rig::new(subject, 75, PAGES, model));
    let mut token = None;
    for positions in [0..75, 75..76, 76..77, 77..78] {
        let phase = if positions.start == 0 { Prefill } else { Decode };
        let given = Span { token, ..drawing(SCORED, span(3, positions)) };
        let found = chained.run(phase, &[Span { token: token.map(|_| LAST_SAMPLED), ..given.clone() }]);
        assert_eq!(found, fed.run(phase, std::slice::from_ref(&given)));
        assert_close(&found, &expected.run(phase, &[given]), 256, tolerance, "model");
        token = Some(found.sampled[0].token);
    }
}

pub fn rows_do_not_depend_on_the_batch(subject: &Subject) {
    check_batches(subject, model);
    check_batches(subject, hybrid);
}

fn check_batches(subject: &Subject, model: fn(&mut Builder)) {
    let row = |output: &crate::Output, rows: std::ops::Range<usize>| {
        output.rows[rows.start * 256..rows.end * 256].to_vec()
    };
    let mut alone = Rig::new(subject, 300, PAGES, model);
    let prompt = alone.run(Prefill, &[drawing(SCORED, span(0, 0..300))]);
    let decoded: Vec<_> =
        (300..312).map(|at| alone.run(Decode, &[drawing(SCORED, span(0, at..at + 1))])).collect();

    let mut shared = Rig::new(subject, 300, PAGES, model);
    let first = shared.run(Prefill, &[span(1, 0..37), span(0, 0..16)]);
    let second = shared.run(Prefill, &[span(0, 16..112), span(2, 0..9)]);
    let third = shared.run(Prefill, &[span(2, 9..20), drawing(SCORED, span(0, 112..300))]);
    assert!([row(&first, 37..53), row(&second, 0..96), row(&third, 11..199)].concat() == prompt.rows);
    assert_eq!(third.sampled, prompt.sampled);

    let among = shared.run(Decode, &[drawing(SCORED, span(1, 37..38)), drawing(SCORED, span(0, 300..301))]);
    assert!(row(&among, 1..2) == decoded[0].rows);
    assert_eq!(among.sampled[1], decoded[0].sampled[0]);
    let replayed = shared.run(Decode, &[span(2, 20..25), drawing(SCORED, span(0, 301..312))]);
    assert!(
        row(&replayed, 5..16)
            == decoded[1..].iter().flat_map(|output| output.rows.clone()).collect::<Vec<_>>()
    );
    assert_eq!(replayed.sampled, decoded[11].sampled);
}

/// For subjects that differ only in what must not matter, such as their number of threads.
pub fn give_the_same_bits(subjects: &[Subject]) {
    let outputs = |subject| {
        [model, hybrid].map(|model| {
            let mut rig = Rig::new(subject, 300, PAGES, model);
            [
                rig.run(Prefill, &[drawing(SCORED, span(0, 0..277)), span(1, 0..23)]),
                rig.run(Decode, &[drawing(SCORED, span(0, 277..278))]),
                rig.run(Decode, &[drawing(SCORED, span(1, 23..30)), drawing(SCORED, span(0, 278..280))]),
            ]
        })
    };
    let first = outputs(&subjects[0]);
    assert!(first.iter().flatten().all(|output| output.faults.is_empty()));
    assert!(subjects[1..].iter().all(|subject| outputs(subject) == first));
}

pub fn flipped_bits_are_faults(subject: &Subject) {
    let mut rig = Rig::new(subject, 70, PAGES, model);
    assert_eq!(rig.run(Prefill, &[span(0, 0..70)]).faults, []);
    let (weights, page) = (|name: &str| Fault::Weights(name.into()), rig.pages[0].clone());
    let matrices =
        ["table", "qkv", "output", "gate", "down", "qkv", "output", "gate", "down"].into_iter().enumerate();
    let vectors = ["norm", "bias", "query norm", "key norm"].into_iter().enumerate();
    let targets = (matrices.map(|(index, name)| (Target::Matrix(Matrix(index)), weights(name))))
        .chain(vectors.map(|(index, name)| (Target::Vector(Vector(index)), weights(name))))
        .chain(
            [Target::Keys { cache: 0, page: page[0] }, Target::Values { cache: 0, page: page[1] }]
                .map(|target| (target, Fault::Cache("cache".into()))),
        );
    for (target, fault) in targets {
        // The first token's embedding is read although nothing is drawn.
        let next = [Span { token: Some(0), ..span(0, 70..71) }];
        rig.backend.damage(crate::Damage::Flip { target, bit: 0 });
        for phase in [Prefill, Decode] {
            assert_eq!(rig.run(phase, &next).faults, std::slice::from_ref(&fault), "{target:?} in {phase:?}");
        }
        rig.backend.damage(crate::Damage::Flip { target, bit: 0 });
        assert_eq!(rig.run(Decode, &next).faults, [], "{target:?} after repair");
    }
}

pub fn values_that_are_not_finite_are_faults(subject: &Subject) {
    check_not_finite(subject, model);
    check_not_finite(subject, hybrid);
}

fn check_not_finite(subject: &Subject, model: fn(&mut Builder)) {
    let headless = |b: &mut Builder| {
        model(b);
        b.program.ops.remove(0);
        b.program.input = b.program.output;
    };
    let mut rig = Rig::new(subject, 20, PAGES, headless);
    for (phase, value) in [(Prefill, f32::NAN), (Decode, f32::INFINITY)] {
        // The bad row reaches the drawn one only through the cache.
        let output =
            rig.run_changed(phase, &[drawing(SCORED, span(0, 0..9))], |input| input[3 * 256 + 77] = value);
        assert_eq!(output.faults, [Fault::NotFinite("output".into())], "{phase:?}");
        // What it left in the page must not reach the next sequence there.
        assert_eq!(rig.run(phase, &[drawing(SCORED, span(0, 0..2))]).faults, []);
    }
}
