//! The multi-token prediction head, against the PyTorch statement of it in `fixtures/train.py`.

use std::collections::HashMap;

use serde::Deserialize;
use tandem_kernels::{Device, PageTables};
use tandem_model::{Model, Shard};
use tandem_step::{Allowed, Draw, KvType, Limits, PAGE_TOKENS, Phase, Sampling, Sequence, Steering, Step};
use tandem_worker::{Drafter, build_program};

use crate::{FAST_TOLERANCE, REFERENCE_TOLERANCE, fixture, open};

#[derive(Deserialize)]
struct Record {
    tokens: Vec<u32>,
    /// By the number of tokens before them.
    drafts: HashMap<usize, Vec<Expected>>,
}

#[derive(Deserialize)]
struct Expected {
    token: u32,
    logprob: f32,
    /// Over the next likeliest token.
    lead: f32,
}

/// Two chunks of a prompt, and then steps as a hybrid has them: the first row, the end of the known rows, and
/// which of the guesses after those are right.
const STEPS: [(usize, usize, &[bool]); 9] = [
    (0, 32, &[]),
    (32, 70, &[]),
    (70, 71, &[]),
    (71, 72, &[true, true, false]),
    (72, 75, &[false, true]),
    (75, 76, &[true; 7]),
    (76, 84, &[true]),
    (84, 86, &[]),
    (86, 87, &[true, false]),
];

fn check(device: Device, file: &str, tolerance: f32) {
    let (Some(mut backend), Some(second)) = (open(device, "the head"), device.open().ok()) else { return };
    let record: Record =
        serde_json::from_slice(&std::fs::read(fixture("trained", "drafts.json")).unwrap()).unwrap();
    let model = Model::open(&fixture("trained", file)).unwrap();
    let (spec, fetch) = (model.spec(), &mut |piece: &_| Ok(model.piece(piece)?));
    let mut program =
        build_program(&mut *backend, &Shard::whole(spec, 0..spec.layers.len()), KvType::F16, fetch).unwrap();
    Drafter::attach(&mut program);
    let limits = Limits { rows: 64, pages: 2, slots: 2, snapshots: 0 };
    backend.prepare(program, limits).unwrap();
    let mut drafter = Drafter::load(second, &model.drafter().unwrap(), fetch).unwrap();

    let (mut tables, mut compared) = (PageTables::new(limits, spec.vocab), 0);
    let forced = |position: usize| Draw {
        sampling: Sampling { logprobs: Some(2), ..Sampling::GREEDY },
        steering: Steering { biases: Vec::new(), allowed: Allowed::Only(record.tokens[position]) },
    };
    for (start, known, guesses) in STEPS {
        let end = known + guesses.len();
        let guessed =
            guesses.iter().zip(&record.tokens[known..]).map(|(&right, &token)| token * u32::from(right));
        let sequence = Sequence {
            slot: 1,
            start: start as u32,
            tokens: record.tokens[start..known].iter().copied().chain(guessed).collect(),
            new_pages: (0..end.div_ceil(PAGE_TOKENS) as u32).collect(),
            guesses: guesses.len() as u32,
            draws: (known..=end).filter(|_| start > 0).map(forced).collect(),
        };
        let phase = if start < 70 { Phase::Prefill } else { Phase::Decode };
        let step = Step { drafts: 3, ..Step::new(phase, vec![sequence]) };
        backend.submit(&tables.admit(&step).unwrap(), &[], &[]).unwrap();
        let output = backend.collect().unwrap();
        let draft = drafter.draft(&step, &output.rows, &output.sampled).unwrap().remove(0);

        let told = known + guesses.iter().take_while(|&&right| right).count() + 1;
        let expected = record.drafts.get(&told).map_or(&[][..], Vec::as_slice);
        assert_eq!(draft.len(), expected.len());
        // After a near tie, either draft is right.
        for (found, expected) in draft.iter().zip(expected).take_while(|(_, it)| it.lead > 2.0 * tolerance) {
            let top = &found.logprobs.as_ref().unwrap().top;
            let distance =
                (top[0].1 - expected.logprob).abs().max((top[0].1 - top[1].1 - expected.lead).abs());
            println!("{file} on {device} after {told} tokens: {distance:.5}");
            assert!(found.token == expected.token && distance <= tolerance);
            compared += 1;
        }
    }
    assert!(compared >= 20);
}

#[test]
fn reference() {
    ["", "model.gguf"].into_iter().for_each(|file| check(Device::Reference, file, REFERENCE_TOLERANCE));
}

#[test]
fn cpu() {
    check(Device::Cpu { threads: 2 }, "", FAST_TOLERANCE);
}

#[test]
fn cuda() {
    let _turn = Device::Cuda(0).take_turn();
    check(Device::Cuda(0), "", FAST_TOLERANCE);
}

#[test]
fn only_a_model_that_has_a_head_drafts() {
    let drafts = |family, file| Model::open(&fixture(family, file)).unwrap().drafter().is_some();
    assert!(drafts("qwen3_5", "") && drafts("qwen3_5", "model.gguf"));
    assert!(!drafts("qwen3_5_moe", "") && !drafts("qwen3_5_moe", "model.gguf") && !drafts("llama", ""));
}
