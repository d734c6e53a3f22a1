//! A small hybrid past 200,000 positions, against PyTorch. `fixtures/make_depth.py` records what that computes.

use serde::Deserialize;
use tandem_kernels::Device;
use tandem_model::Model;

use crate::pass::{Found, Record, distance};
use crate::{FAST_TOLERANCE, fixture, open};

const CHUNK: usize = 4096;

#[derive(Deserialize)]
struct Expected {
    prompt: usize,
    /// After the prompt, and after each later token.
    logprobs: Vec<Vec<f32>>,
}

/// As in the script.
fn token(position: usize) -> u32 {
    let mixed = (position as u32).wrapping_mul(2_654_435_761);
    ((mixed ^ mixed >> 15).wrapping_mul(2_246_822_519) >> 16) % 20
}

fn check(device: Device) {
    if open(device, "depth").is_none() {
        return;
    }
    let Expected { prompt, logprobs } =
        serde_json::from_slice(&std::fs::read(fixture("deep", "expected.json")).unwrap()).unwrap();
    let tokens: Vec<u32> = (0..prompt + logprobs.len() - 1).map(token).collect();
    let model = Model::open(&fixture("deep", "")).unwrap();
    let record = Record::of(tokens[..prompt].chunks(CHUNK), &tokens[prompt..]);
    let mut found = record.run(device, &model, model.spec());
    let found = found.split_off(found.len() - logprobs.len());
    let expected: Found = logprobs.into_iter().map(|row| (0..).zip(row).collect()).collect();
    let distance = distance(&found, &expected);
    println!("{prompt} positions on {device}: {distance:.5}");
    assert!(distance <= FAST_TOLERANCE, "{distance} from PyTorch");
}

#[test]
#[ignore = "takes a minute or two"]
fn cpu() {
    check(Device::Cpu { threads: Device::cores() });
}

#[test]
fn cuda() {
    let _turn = Device::Cuda(0).take_turn();
    check(Device::Cuda(0));
}
