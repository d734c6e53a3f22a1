//! The cases for verdicts.

use fastrand::Rng;
use tandem_step::Fault;
use tandem_step::Phase::{self, Decode, Prefill};

use super::Subject;
use super::models::{HIDDEN, Model, SCORED, hybrid, model, q8_model};
use super::rig::{Builder, Rig, Span, drawing, span};
use crate::{Damage, Matrix, Mixture, Op, Output, Target, Vector};

type Targets = Vec<(Target, Fault)>;

fn weights(matrices: impl IntoIterator<Item = String>, vectors: &[&str]) -> Targets {
    let matrices =
        matrices.into_iter().enumerate().map(|(index, name)| (Target::Matrix(Matrix(index)), name));
    let vectors =
        vectors.iter().enumerate().map(|(index, &name)| (Target::Vector(Vector(index)), name.into()));
    matrices.chain(vectors).map(|(target, name)| (target, Fault::Weights(name))).collect()
}

/// A cache's page is a place in slot 0's table.
pub(super) fn model_targets() -> Targets {
    let layers = ["first", "second"];
    let matrices =
        layers.map(|layer| ["qkv", "output", "gate", "down"].map(|part| format!("{layer} {part}")));
    let matrices = ["table".into()].into_iter().chain(matrices.concat());
    let mut targets = weights(matrices, &["norm", "bias", "query norm", "key norm"]);
    for (cache, layer) in layers.into_iter().enumerate() {
        let sides =
            [Target::Keys { cache, page: cache as u32 }, Target::Values { cache, page: 1 - cache as u32 }];
        targets.extend(sides.map(|target| (target, Fault::Cache(format!("{layer} cache")))));
    }
    targets
}

pub(super) fn hybrid_targets() -> Targets {
    let matrices = ["table", "unmixed", "mixed", "router", "gates", "downs", "gates", "downs"];
    let mut targets = weights(matrices.map(Into::into), &["convolution", "rate", "bias", "head norm"]);
    let state = [Target::State { state: 0, slot: 0 }, Target::History { state: 0, slot: 0 }];
    targets.extend(state.map(|target| (target, Fault::State("state".into()))));
    targets
}

/// Runs a prompt and then one more row, with a bit flipped during the second step.
fn flipped(rig: &mut Rig, flip: Option<(Target, u64)>, phase: Phase, drawn: bool) -> Output {
    assert_eq!(rig.run(Prefill, &[span(0, 0..80)]).faults, [], "before {flip:?}");
    let flip = flip.map(|(mut target, bit)| {
        if let Target::Keys { page, .. } | Target::Values { page, .. } = &mut target {
            *page = rig.pages[0][*page as usize];
        }
        Damage::Flip { target, bit }
    });
    let next = Span { token: Some(0), ..span(0, 80..81) };
    flip.iter().for_each(|flip| rig.backend.damage(flip.clone()));
    let output = rig.run(phase, &[if drawn { drawing(SCORED, next) } else { next }]);
    flip.iter().for_each(|flip| rig.backend.damage(flip.clone()));
    output
}

/// The first token's embedding is read although nothing is drawn.
pub(super) fn check_first_bits(subject: &Subject, model: Model, targets: Targets) {
    let mut rig = Rig::new(subject, 81, 4, model);
    for (target, fault) in targets {
        for phase in [Prefill, Decode] {
            let faults = flipped(&mut rig, Some((target, 0)), phase, false).faults;
            assert_eq!(faults, std::slice::from_ref(&fault), "{target:?} in {phase:?}");
        }
    }
}

pub fn flipped_bits_are_faults(subject: &Subject) {
    check_first_bits(subject, &model, model_targets());
}

pub fn flipped_bits_in_hybrids_are_faults(subject: &Subject) {
    check_first_bits(subject, &hybrid, hybrid_targets());
}

/// A bit may be padding, or belong to an expert or a token that is not read.
pub fn no_flipped_bit_changes_a_clean_result(subject: &Subject) {
    let mut rng = Rng::with_seed(5);
    let caches = || model_targets().into_iter().filter(|target| matches!(target.1, Fault::Cache(_)));
    let q8_targets = caches().cycle().take(12).collect();
    for (model, targets) in
        [(&model as Model, model_targets()), (&q8_model, q8_targets), (&hybrid, hybrid_targets())]
    {
        let (mut rig, mut caught) = (Rig::new(subject, 81, 4, model), 0);
        for phase in [Prefill, Decode] {
            let clean = flipped(&mut rig, None, phase, true);
            for (target, fault) in &targets {
                let flip = (*target, rng.u64(..));
                let output = flipped(&mut rig, Some(flip), phase, true);
                caught += usize::from(output.faults.contains(fault));
                assert!(
                    output.faults.contains(fault) || output == clean,
                    "{flip:?} in {phase:?}: {:?}",
                    output.faults
                );
            }
        }
        assert!(caught >= targets.len() * 2 / 3, "only {caught} flips were faults");
    }
}

pub fn unchecked_programs_have_no_checksum_faults(subject: &Subject) {
    for (model, targets) in [(&model as Model, model_targets()), (&hybrid, hybrid_targets())] {
        let mut checked = Rig::new(subject, 81, 4, model);
        let mut rig = Rig::new(subject, 81, 4, |b| {
            model(b);
            b.program.checked = false;
        });
        for phase in [Prefill, Decode] {
            let [found, wanted] = [&mut rig, &mut checked].map(|rig| flipped(rig, None, phase, true));
            assert!(found.rows == wanted.rows && found.sampled == wanted.sampled, "{phase:?}");
            for &(target, _) in targets.iter().rev().step_by(2) {
                assert_eq!(
                    flipped(&mut rig, Some((target, 0)), phase, true).faults,
                    [],
                    "{target:?} in {phase:?}"
                );
            }
        }
    }
}

pub fn values_that_are_not_finite_are_faults(subject: &Subject) {
    check_not_finite(subject, &model, &hybrid);
}

pub(super) fn check_not_finite(subject: &Subject, model: Model, hybrid: Model) {
    check_bad_input(subject, model);
    check_bad_input(subject, hybrid);
    check_blame(subject, model, 1, true, &["first qkv", "first cache", "first output"]);
    check_blame(subject, model, 4, true, &["first gate", "first down"]);
    check_blame(subject, model, 9, true, &["second gate", "second down"]);
    check_blame(subject, model, 9, false, &["second gate", "second down"]);
    check_blame(subject, model, 11, true, &["output"]);
    check_blame(subject, hybrid, 1, true, &["unmixed", "state", "mixed"]);
    check_blame(subject, hybrid, 4, true, &["router", "gates", "downs"]);
}

fn check_bad_input(subject: &Subject, model: Model) {
    let headless = |b: &mut Builder| {
        model(b);
        b.program.ops.remove(0);
        b.program.input = b.program.output;
    };
    let mut rig = Rig::new(subject, 20, 4, headless);
    for (phase, value) in [(Prefill, f32::NAN), (Decode, f32::INFINITY)] {
        let output =
            rig.run_changed(phase, &[drawing(SCORED, span(0, 0..9))], |input| input[3 * HIDDEN + 77] = value);
        assert_eq!(output.faults, [Fault::NotFinite("input".into())], "{phase:?}");
        // What it left in the page must not reach the next sequence there.
        assert_eq!(rig.run(phase, &[drawing(SCORED, span(0, 0..2))]).faults, []);
    }
}

/// Poisons the norm of operation `op`. Unless a token is `drawn`, only the output rows show what the last block made.
fn check_blame(subject: &Subject, model: Model, op: usize, drawn: bool, sites: &[&str]) {
    let mut rig = Rig::new(subject, 20, 4, |b| {
        model(b);
        let poisoned = b.poisoned_norm(HIDDEN);
        let (Op::Project { norm, .. }
        | Op::Gate { norm, .. }
        | Op::Sample { norm, .. }
        | Op::Mixture(Mixture { norm, .. })) = &mut b.program.ops[op]
        else {
            unreachable!("the operation has a norm")
        };
        *norm = poisoned;
    });
    for (phase, rows) in [(Prefill, 19), (Decode, 1), (Decode, 5)] {
        let faults = rig
            .run(phase, &[if drawn { drawing(SCORED, span(0, 0..rows)) } else { span(0, 0..rows) }])
            .faults;
        let blamed = matches!(&faults[..], [Fault::NotFinite(site)] if sites.contains(&site.as_str()));
        assert!(blamed, "operation {op}, {phase:?} of {rows} rows: {faults:?}");
    }
}
