//! The cases for what audits and repairs need: taps, the names of kernels, and plain code.

use tandem_model::Format;
use tandem_step::KvType;
use tandem_step::Phase::{Decode, Prefill};

use super::attention::attention;
use super::cases::{check_batches, projection, ragged};
use super::faults::{check_first_bits, check_not_finite, hybrid_targets, model_targets};
use super::models::{HIDDEN, Model, SCORED, hybrid, model, plainly, q8_model};
use super::rig::{Builder, Pair, Rig, Span, assert_close, assert_near, drawing, span};
use super::{Subject, reference};
use crate::reference::plain::{Recurrence, route};
use crate::{Damage, Heads, Matrix, Mixture, Op, Output, Recording, Recur, Tap};

/// Each of a recording's parts. A `fresh` sequence has anything for its state before.
fn parts(recording: &Recording, fresh: bool) -> Vec<&[f32]> {
    match recording {
        Recording::Embed { output } => vec![output],
        Recording::Product { input, output } => vec![input, output],
        Recording::Accumulate { input, residual: [before, after] } => vec![input, before, after],
        Recording::Mixture { residual, logits, hidden } => {
            residual.iter().chain([logits]).chain(hidden).map(Vec::as_slice).collect()
        }
        Recording::Attend { qkv, entry, plain, output } => vec![qkv, entry, plain, output],
        Recording::Recur { inputs, state, output } => {
            let states = state[usize::from(fresh)..].iter().map(|state| state.split_at(Recurrence::HISTORY));
            states.flat_map(<[_; 2]>::from).chain([inputs.as_slice(), output]).collect()
        }
    }
}

/// Within a model, the small differences in its inputs would turn many roundings by a whole step.
fn q8_attention(b: &mut Builder) {
    attention(Heads { queries: 8, kv: 2, size: 128 }, KvType::Q8, true, 128, false)(b);
}

pub fn records_like_the_reference(subject: &Subject) {
    for model in [&model as Model, &q8_attention, &hybrid] {
        check_recordings(subject, model);
    }
}

/// Taps every operation at the last row of each sequence, which draws.
fn check_recordings(subject: &Subject, model: Model) {
    let [mut tapped, mut untapped, mut expected] =
        [subject, subject, &reference()].map(|subject| Rig::new(subject, 81, 4, model));
    let steps = [
        (Prefill, vec![span(0, 0..64), span(1, 0..17)]),
        (Prefill, vec![span(1, 17..20), span(0, 64..85)]),
        (Decode, vec![span(0, 85..86)]),
        (Decode, vec![span(1, 20..21), Span { guesses: 2, ..span(0, 86..91) }]),
        (Decode, vec![span(0, 89..98), span(2, 0..2)]),
    ];
    let mut strays = 0;
    for (step, (phase, spans)) in steps.into_iter().enumerate() {
        let spans: Vec<_> = spans.into_iter().map(|span| drawing(SCORED, span)).collect();
        let tap = |op, sequence: usize| {
            let rows: usize = spans[..=sequence].iter().map(|span| span.positions.len()).sum();
            Tap { op, row: rows - 1, head: (step + sequence) % 3 }
        };
        let taps: Vec<_> = (0..tapped.program.ops.len() * spans.len())
            .map(|at| tap(at / spans.len(), at % spans.len()))
            .collect();
        (tapped.taps, expected.taps) = (taps.clone(), taps.clone());
        let (mut found, wanted) = (tapped.run(phase, &spans), expected.run(phase, &spans));
        let recordings = std::mem::take(&mut found.recordings);
        assert!(found.faults.is_empty() && found == untapped.run(phase, &spans), "taps changed step {step}");
        assert_eq!(recordings.len(), taps.len());
        for (sequence, span) in spans.iter().enumerate() {
            for at in (sequence..taps.len()).step_by(spans.len()) {
                let (op, label) = (&tapped.program.ops[taps[at].op], format!("step {step}, {:?}", taps[at]));
                let [recording, wanted] = [&recordings[at], &wanted.recordings[at]];
                // Rounding may turn a near tie among experts, and then the rest of the row differs.
                if choices(op, recording) != choices(op, wanted) {
                    strays += 1;
                    break;
                }
                let [own, wanted] =
                    [recording, wanted].map(|recording| parts(recording, span.positions.start == 0));
                assert_eq!(own.len(), wanted.len(), "{label}");
                for (part, (own, wanted)) in own.into_iter().zip(wanted).enumerate() {
                    assert_near(own, wanted, subject.model_tolerance(), &format!("{label}, part {part}"));
                }
                match (op, recording) {
                    (_, Recording::Attend { plain, output, .. }) => {
                        assert_near(output, plain, subject.float_tolerance, &label)
                    }
                    (Op::Sample { .. }, Recording::Product { input, .. }) => {
                        assert!(input[..] == found.rows[taps[at].row * HIDDEN..][..HIDDEN], "{label}");
                    }
                    _ => (),
                }
            }
        }
    }
    assert!(strays <= 2, "{strays} rows chose other experts");
}

fn choices(op: &Op, recording: &Recording) -> Vec<usize> {
    let (Op::Mixture(mixture), Recording::Mixture { logits, .. }) = (op, recording) else {
        return Vec::new();
    };
    route(mixture, logits).into_iter().map(|choice| choice.0).collect()
}

pub fn plain_code_reads_every_format(subject: &Subject) {
    for &format in Format::ALL {
        let parts = [(format, 203)];
        let build = plainly(projection(&parts, ragged(format)), &[Prefill, Decode]);
        let mut pair = Pair::new(subject, format!("{format}"), &[], 19, 1, build);
        pair.check(Prefill, &[span(0, 0..19)]);
        pair.check(Decode, &[span(0, 0..1)]);
    }
}

pub fn plain_code_keeps_the_promises(subject: &Subject) {
    // Plain and fast code each go on from what the other has kept.
    for phase in [Prefill, Decode] {
        for model in [model, q8_attention, hybrid] {
            check_recordings(subject, &plainly(model, &[phase]));
        }
    }
    let [model, q8_model, hybrid] = [model, q8_model, hybrid].map(|model| plainly(model, &[Prefill, Decode]));
    check_batches(subject, &q8_model);
    check_batches(subject, &hybrid);
    check_first_bits(subject, &model, model_targets().into_iter().step_by(2).collect());
    check_first_bits(subject, &hybrid, hybrid_targets());
    check_not_finite(subject, &model, &hybrid);
}

/// An operation that differs from `op` as [`Damage::Replace`] allows.
fn wrong(mut op: Op, twin: Matrix) -> Op {
    match &mut op {
        Op::Embed { scale, .. } => *scale *= 4.0,
        Op::Attend(attend) => attend.scale *= 4.0,
        Op::Accumulate { matrix, .. } => *matrix = twin,
        Op::Project { norm, .. }
        | Op::Gate { norm, .. }
        | Op::Sample { norm, .. }
        | Op::Recur(Recur { norm, .. })
        | Op::Mixture(Mixture { norm, .. }) => norm.epsilon = 100.0,
        Op::Sum { .. } => (),
    }
    op
}

pub fn plain_code_mends_a_wrong_kernel(subject: &Subject) {
    for (model, ops) in [(&model as Model, &[0, 1, 2, 3, 4, 11][..]), (&hybrid, &[2, 4])] {
        let twin = std::cell::Cell::new(Matrix(0));
        let mut rig = Rig::new(subject, 20, 4, |b: &mut Builder| {
            model(b);
            twin.set(b.stacked("twin", &[(Format::Q4_K, HIDDEN)], HIDDEN));
        });
        let run = |rig: &mut Rig, phase| rig.run(phase, &[drawing(SCORED, span(0, 0..3))]);
        for (phase, other) in [(Decode, Prefill), (Prefill, Decode)] {
            let spared = run(&mut rig, other);
            for &op in ops {
                let (own, label) = (rig.program.ops[op].clone(), format!("operation {op} in {phase:?}"));
                let (right, name) = (run(&mut rig, phase), rig.backend.kernel(op, phase, 3));
                rig.backend.damage(Damage::Replace { op, phase, with: wrong(own.clone(), twin.get()) });
                assert_eq!(rig.backend.kernel(op, phase, 3), name, "an audit condemns a kernel by its name");
                let broken = run(&mut rig, phase);
                assert!(broken.faults.is_empty() && broken.sampled != right.sampled, "{label}");
                assert!(run(&mut rig, other) == spared, "{label}");
                rig.backend.damage(Damage::Replace { op, phase, with: own.clone() });
                assert!(run(&mut rig, phase) == right, "{label}");

                rig.backend.damage(Damage::Replace { op, phase, with: wrong(own, twin.get()) });
                rig.backend.use_plain(&[op], phase).unwrap();
                assert!(!name.is_empty() && rig.backend.kernel(op, phase, 3) != name, "{label}");
                let mended = run(&mut rig, phase);
                assert_close(&mended, &right, HIDDEN, subject.model_tolerance(), &label);
                let best = |output: &Output| output.sampled[0].logprobs.as_ref().unwrap().chosen;
                assert!((best(&mended) - best(&right)).abs() < 0.1, "{label}");
            }
        }
    }
}

pub fn memory_is_settled_at_the_start(subject: &Subject) {
    let [mut small, large] = [4, 44].map(|pages| Rig::new(subject, 81, pages, model));
    let settled = small.backend.allocated();
    // Two layers of two heads of 64, with keys and values as f16.
    let pages = 40 * 2 * 64 * 2 * 64 * 2 * 2;
    assert!((pages..pages * 2).contains(&(large.backend.allocated() - settled)));
    for start in [0, 80, 160] {
        small.run(Prefill, &[drawing(SCORED, span(0, start..start + 80))]);
    }
    small.run(Decode, &[drawing(SCORED, span(0, 240..256))]);
    assert_eq!(small.backend.allocated(), settled);
}
