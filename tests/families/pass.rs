//! Runs a model over a recorded sequence, with no cluster.

use std::path::Path;

use serde::Deserialize;
use tandem_kernels::{Backend, PageTables};
use tandem_model::{Model, ModelSpec, Shard};
use tandem_step::{KvType, Limits, PAGE_TOKENS, Phase, Sampling, Sequence, Step};
use tandem_worker::build_program;

const LIMITS: Limits = Limits { rows: 128, pages: 4, slots: 1, snapshots: 0 };

#[derive(Deserialize)]
pub struct Record {
    prefill: Vec<Chunk>,
    decode: Vec<Chunk>,
}

#[derive(Deserialize)]
struct Chunk {
    tokens: Vec<u32>,
    /// Of the whole vocabulary, after the last of `tokens`.
    logprobs: Vec<f32>,
}

impl Record {
    pub fn read(path: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    /// The furthest that any log probability is from the record, when `model`'s tensors run as `spec`.
    pub fn distance(&self, backend: &mut dyn Backend, model: &Model, spec: &ModelSpec) -> f32 {
        let shard = Shard::whole(spec, 0..spec.layers.len());
        let program = build_program(backend, &shard, KvType::F16, &mut |piece| Ok(model.piece(piece)?));
        backend.prepare(program.unwrap(), LIMITS).unwrap();
        let mut tables = PageTables::new(LIMITS, spec.vocab);
        let sampling = Sampling { logprobs: Some(spec.vocab as u8), ..Sampling::GREEDY };
        let (mut start, mut distance) = (0u32, 0f32);
        for (phase, chunks) in [(Phase::Prefill, &self.prefill), (Phase::Decode, &self.decode)] {
            for Chunk { tokens, logprobs } in chunks {
                let end = start + tokens.len() as u32;
                let new_pages =
                    (start.div_ceil(PAGE_TOKENS as u32)..end.div_ceil(PAGE_TOKENS as u32)).collect();
                let sequence = Sequence {
                    slot: 0,
                    start,
                    tokens: tokens.clone(),
                    new_pages,
                    guesses: 0,
                    draws: vec![sampling.into()],
                };
                let step = Step::new(phase, vec![sequence]);
                backend.submit(&tables.admit(&step).unwrap(), &[], &[]).unwrap();
                let output = backend.collect().unwrap();
                assert_eq!(output.faults, []);
                let found = &output.sampled[0].logprobs.as_ref().unwrap().top;
                assert_eq!(found.len(), logprobs.len());
                for &(token, logprob) in found {
                    assert!(logprob.is_finite());
                    distance = distance.max((logprob - logprobs[token as usize]).abs());
                }
                start = end;
            }
        }
        distance
    }
}
