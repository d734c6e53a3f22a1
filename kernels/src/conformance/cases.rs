//! What every backend must do.

use tandem_model::Format;
use tandem_step::Phase::{Decode, Prefill};
use tandem_step::{LAST_SAMPLED, Sampling};

pub use super::attention::*;
pub use super::audits::*;
pub use super::faults::*;
pub use super::hybrids::{mixes_experts, mixes_experts_of_every_format, recurs_over_slots};
use super::models::{HIDDEN, Model, SCORED, hybrid, model};
pub use super::ranks::*;
use super::rig::{Builder, Pair, Rig, Span, VOCAB, assert_close, drawing, span};
pub use super::steps::*;
use super::{Subject, reference};
use crate::Op;

const ROWS: usize = 277;
const PAGES: usize = 40;

/// A width that the format allows and that is no multiple of a larger tile.
pub(super) fn ragged(format: Format) -> usize {
    match format.block_values() {
        1 => 301,
        32 => 352,
        block => 3 * block,
    }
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

pub(super) fn projection(parts: &[(Format, usize)], columns: usize) -> impl Fn(&mut Builder) {
    let width = parts.iter().map(|part| part.1).sum();
    move |b| {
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
    }
}

fn check_projection(subject: &Subject, parts: &[(Format, usize)], columns: usize, rows: usize) {
    let (formats, build): (Vec<_>, _) =
        (parts.iter().map(|part| part.0).collect(), projection(parts, columns));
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
                    let span = span(slot as u32, 0..length);
                    if slot == 1 { span } else { drawing(sampling, span) }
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

pub fn runs_a_model_on_its_own_tokens(subject: &Subject) {
    let [mut chained, mut fed, mut expected] =
        [subject, subject, &reference()].map(|subject| Rig::new(subject, 75, PAGES, model));
    let mut token = None;
    for positions in [0..75, 75..76, 76..77, 77..78] {
        let phase = if positions.start == 0 { Prefill } else { Decode };
        let given = Span { token, ..drawing(SCORED, span(3, positions)) };
        let found = chained.run(phase, &[Span { token: token.map(|_| LAST_SAMPLED), ..given.clone() }]);
        assert_eq!(found, fed.run(phase, std::slice::from_ref(&given)));
        assert_close(&found, &expected.run(phase, &[given]), HIDDEN, subject.model_tolerance(), "model");
        token = Some(found.sampled[0].token);
    }
}

pub fn rows_do_not_depend_on_the_batch(subject: &Subject) {
    check_batches(subject, &model);
    check_batches(subject, &hybrid);
}

pub(super) fn check_batches(subject: &Subject, model: Model) {
    let row = |output: &crate::Output, rows: std::ops::Range<usize>| {
        output.rows[rows.start * HIDDEN..rows.end * HIDDEN].to_vec()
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
