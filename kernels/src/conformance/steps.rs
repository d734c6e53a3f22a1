//! The cases for what a step may ask beyond plain rows. Each must give the bits of a plainer way to the same rows.

use std::ops::Range;

use tandem_step::Phase::{Decode, Prefill};
use tandem_step::{Allowed, Draw, Fault, LAST_SAMPLED, Sampling, StateCopy, Steering};

use super::Subject;
use super::models::{HIDDEN, SCORED, hybrid, model};
use super::rig::{Builder, Rig, SNAPSHOTS, Span, VOCAB, drawing, span};
use crate::{Damage, Output, Target};

fn rig(subject: &Subject, model: fn(&mut Builder)) -> Rig {
    Rig::new(subject, 150, 16, model)
}

/// Slot 0's text, in another slot.
fn twin(slot: u32, positions: Range<usize>) -> Span {
    Span { text: 0, ..span(slot, positions) }
}

fn scoring(span: Span) -> Span {
    Span { draws: vec![SCORED.into(); span.positions.len()], ..span }
}

/// Requires a clean verdict, and that rows from `first` on, which all draw, are those of `wanted`.
fn assert_rows(found: &Output, first: usize, wanted: &[Output], label: &str) {
    assert_eq!(found.faults, [], "{label}");
    for (row, wanted) in (first..).zip(wanted) {
        assert!(found.rows[row * HIDDEN..][..HIDDEN] == wanted.rows, "{label}: row {row}");
        assert_eq!(found.sampled[row], wanted.sampled[0], "{label}: row {row}");
    }
}

pub fn copies_states(subject: &Subject) {
    let (mut rig, [first, second]) = (rig(subject, hybrid), SNAPSHOTS);
    let copy = |from, to| StateCopy { from, to };
    for phase in [Prefill, Decode] {
        rig.run(Prefill, &[span(0, 0..32), span(1, 0..32), span(2, 0..32)]);
        // The copy is made before the step's rows change the state.
        rig.copies = vec![copy(0, first)];
        let wanted = rig.run(phase, &[drawing(SCORED, span(0, 32..37))]);
        assert_eq!(wanted.faults, []);
        rig.copies = vec![copy(first, second), copy(2, first), copy(second, 1)];
        assert!(rig.run(phase, &[drawing(SCORED, twin(1, 32..37))]) == wanted, "{phase:?}");
        rig.copies = vec![copy(second, 0)];
        assert!(rig.run(phase, &[drawing(SCORED, span(0, 32..37))]) == wanted, "{phase:?}");

        for target in [Target::State { state: 0, slot: second }, Target::History { state: 0, slot: second }] {
            rig.backend.damage(Damage::Flip { target, bit: 0 });
            rig.copies = vec![copy(second, 2)];
            assert_eq!(
                rig.run(phase, &[span(2, 32..33)]).faults,
                [Fault::State("state".into())],
                "{target:?}"
            );
            rig.backend.damage(Damage::Flip { target, bit: 0 });
        }
    }
}

pub fn guesses_change_no_bit(subject: &Subject) {
    for model in [model, hybrid] {
        let mut rig = rig(subject, model);
        rig.run(Prefill, &[span(0, 0..58), twin(1, 0..58), span(2, 0..3)]);
        let wanted: Vec<_> = (58..80).map(|at| rig.run(Decode, &[scoring(span(0, at..at + 1))])).collect();
        // Each step starts at the last one's first guess. The second's wrong rows reach into a new page.
        let steps =
            [(58..62, 3, 2), (59..68, 6, 5), (62..64, 1, 0), (63..78, 7, 4), (71..73, 1, 1), (72..73, 0, 0)];
        for (round, (positions, guesses, wrong)) in steps.into_iter().enumerate() {
            let (right, label) =
                (&wanted[positions.start - 58..positions.end - wrong - 58], format!("{positions:?}"));
            let own = scoring(Span { guesses, wrong, ..twin(1, positions) });
            assert_rows(&rig.run(Decode, &[scoring(span(2, 3 + round..4 + round)), own]), 1, right, &label);
        }
        // Prefill too must take the cache and the state as rejected guesses left them.
        rig.run(Decode, &[Span { guesses: 8, wrong: 8, ..twin(1, 73..88) }]);
        let wanted = rig.run(Prefill, &[drawing(SCORED, span(0, 80..83))]);
        assert!(wanted.faults.is_empty() && rig.run(Prefill, &[drawing(SCORED, twin(1, 80..83))]) == wanted);
    }
}

pub fn draws_for_several_rows(subject: &Subject) {
    let mut rig = rig(subject, model);
    let draw =
        |at: usize| Draw::from(Sampling { temperature: 0.5 * (at % 3) as f32, seed: at as u64, ..SCORED });
    for phase in [Prefill, Decode] {
        let alone =
            |at: usize| rig.run(phase, &[Span { draws: vec![draw(at)], ..span(0, 0..at + 1) }]).sampled;
        let wanted: Vec<_> = [6, 7, 8, 9, 10, 3, 4].into_iter().flat_map(alone).collect();
        let several = |slot, rows: Range<usize>| Span {
            draws: rows.clone().map(draw).collect(),
            ..twin(slot, 0..rows.end)
        };
        assert_eq!(rig.run(phase, &[several(1, 6..11), several(2, 3..5)]).sampled, wanted, "{phase:?}");
        // A slot keeps the last of its draws.
        let mut next = |token| rig.run(Decode, &[Span { token: Some(token), ..span(1, 11..12) }]);
        assert!(next(LAST_SAMPLED) == next(wanted[4].token), "{phase:?}");
    }
}

pub fn steers_draws(subject: &Subject) {
    let mut rig = rig(subject, model);
    let scored = Sampling { logprobs: Some(20), ..SCORED };
    let free = rig.run(Decode, &[drawing(scored, span(0, 0..1))]).sampled.remove(0).logprobs.unwrap();
    let (token, gap) = (|rank: usize| free.top[rank].0, |rank: usize| free.top[0].1 - free.top[rank].1);
    let mask = |tokens: &[u32]| {
        let mut words = vec![0; *tokens.iter().max().unwrap() as usize / 32 + 1];
        tokens.iter().for_each(|token| words[*token as usize / 32] |= 1 << (token % 32));
        Allowed::Mask(words)
    };
    let (hot, last) = (Sampling { temperature: 50.0, seed: 3, ..scored }, VOCAB as u32 - 1);
    let most: Vec<_> = (0..=last).filter(|&other| other != token(0)).collect();
    let cases = [
        (scored, vec![], Allowed::All, token(0)),
        (scored, vec![(token(0), -100.0)], Allowed::All, token(1)),
        (scored, vec![(token(9), 0.9 * gap(9))], Allowed::All, token(0)),
        (scored, vec![(token(9), 0.6 * gap(9)), (token(9), 0.6 * gap(9))], Allowed::All, token(9)),
        (scored, vec![(last, 1e9)], Allowed::All, last),
        (hot, vec![(token(0), 1e9)], Allowed::Only(token(7)), token(7)),
        (hot, vec![], mask(&[5]), 5),
        (scored, vec![], mask(&most), token(1)),
        (scored, vec![(token(12), 50.0)], mask(&[token(4), token(12)]), token(12)),
        // Filters see the steered logits.
        (Sampling { top_k: 1, ..hot }, vec![], mask(&[token(4), token(12), token(19)]), token(4)),
        (Sampling { top_k: 40, ..hot }, vec![], Allowed::Only(token(19)), token(19)),
        (Sampling { top_p: 0.1, ..hot }, vec![], mask(&[token(6), token(18)]), token(6)),
        (Sampling { min_p: 0.9, ..hot }, vec![(token(15), 100.0)], Allowed::All, token(15)),
    ];
    let spans = (0..).zip(&cases).map(|(slot, (sampling, biases, allowed, _))| {
        let steering = Steering { biases: biases.clone(), allowed: allowed.clone() };
        Span { draws: vec![Draw { sampling: *sampling, steering }], ..twin(slot, 0..1) }
    });
    let output = rig.run(Decode, &spans.collect::<Vec<_>>());
    assert_eq!((output.faults, output.sampled.len()), (vec![], cases.len()));
    for (index, (sampled, case)) in output.sampled.iter().zip(&cases).enumerate() {
        let logprobs = sampled.logprobs.as_ref().unwrap();
        assert_eq!(
            (sampled.token, &logprobs.top, logprobs.logits_sum),
            (case.3, &free.top, free.logits_sum),
            "{index}"
        );
        let own = free.top.iter().find(|top| top.0 == sampled.token);
        assert!(
            own.map_or(logprobs.chosen <= free.top[19].1, |own| (own.1 - logprobs.chosen).abs() < 1e-4),
            "{index}"
        );
    }
    // Steering lasts for one draw.
    let spans: Vec<_> = (0..cases.len() as u32).map(|slot| drawing(scored, twin(slot, 0..1))).collect();
    assert!(rig.run(Decode, &spans).sampled.iter().all(|sampled| sampled.token == token(0)));
}

pub fn shares_pages(subject: &Subject) {
    let mut rig = rig(subject, model);
    let prompt = rig.run(Prefill, &[span(0, 0..150)]);
    let decoded = [rig.run(Decode, &[scoring(span(0, 150..151))])];
    rig.share(0, 1, 2);
    rig.share(0, 2, 1);
    let both = rig.run(Prefill, &[twin(1, 128..150), twin(2, 64..150)]);
    assert!(
        both.faults.is_empty()
            && both.rows == [&prompt.rows[128 * HIDDEN..], &prompt.rows[64 * HIDDEN..]].concat()
    );
    let next = [0, 1, 2].map(|slot| scoring(twin(slot, 150..151)));
    let all = rig.run(Decode, &next);
    (0..3).for_each(|row| assert_rows(&all, row, &decoded, "shared"));
    // The slot that did not write a page checks it too.
    rig.backend.damage(Damage::Flip { target: Target::Values { cache: 0, page: rig.pages[0][1] }, bit: 0 });
    assert_eq!(rig.run(Decode, &next[1..2]).faults, [Fault::Cache("first cache".into())]);
    assert_eq!(rig.run(Decode, &next[2..]).faults, []);
}
