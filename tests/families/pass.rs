//! Runs a model over a recorded sequence, with no cluster.

use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};

use serde::Deserialize;
use tandem_kernels::{Device, Error, PageTables, Peers};
use tandem_model::{Division, Model, ModelSpec, Shard};
use tandem_step::{KvType, Limits, MAX_TOP_LOGPROBS, PAGE_TOKENS, Phase, Sampling, Sequence, Step};
use tandem_worker::build_program;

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

/// The likeliest tokens, with their log probabilities.
type Top = Vec<(u32, f32)>;
/// One after each chunk.
pub type Found = Vec<Top>;

/// One rank's channels to and from every rank. A rank that panics fails the others.
struct Channels(usize, Vec<Sender<Vec<u32>>>, Vec<Receiver<Vec<u32>>>);

impl Channels {
    fn between(ranks: usize) -> Vec<Self> {
        let mut all = Vec::from_iter((0..ranks).map(|rank| Self(rank, Vec::new(), Vec::new())));
        for pair in 0..ranks * ranks {
            let (sender, receiver) = channel();
            all[pair / ranks].1.push(sender);
            all[pair % ranks].2.push(receiver);
        }
        all
    }
}

impl Peers for Channels {
    fn rank(&self) -> usize {
        self.0
    }

    fn ranks(&self) -> usize {
        self.1.len()
    }

    fn exchange(&mut self, own: &[u32], each: &mut dyn FnMut(usize, &[u32])) -> Result<(), Error> {
        self.1.iter().for_each(|other| drop(other.send(own.into())));
        for (rank, other) in self.2.iter().enumerate() {
            each(rank, &other.recv().map_err(|_| Error::Device(format!("rank {rank} has gone")))?);
        }
        Ok(())
    }
}

/// The furthest that a token's log probability is from the same token's in `other`, where both have it.
pub fn distance(found: &Found, other: &Found) -> f32 {
    assert_eq!(found.len(), other.len());
    let chunk = |(found, other): (&Top, &Top)| {
        let pair = |&(token, logprob): &(u32, f32)| Some(logprob - other.iter().find(|it| it.0 == token)?.1);
        let differences: Vec<f32> = found.iter().filter_map(pair).collect();
        assert!(2 * differences.len() > found.len() && differences.iter().all(|it| it.is_finite()));
        differences
    };
    found.iter().zip(other).flat_map(chunk).fold(0.0, |most, difference| difference.abs().max(most))
}

impl Record {
    pub fn read(path: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    /// Tokens with nothing expected of them.
    pub fn of<'a>(prompt: impl Iterator<Item = &'a [u32]>, answer: &'a [u32]) -> Self {
        let chunk = |tokens: &[u32]| Chunk { tokens: tokens.into(), logprobs: Vec::new() };
        Self { prefill: prompt.map(chunk).collect(), decode: answer.chunks(1).map(chunk).collect() }
    }

    pub fn expected(&self) -> Found {
        let chunks = self.prefill.iter().chain(&self.decode);
        chunks.map(|chunk| (0..).zip(chunk.logprobs.iter().copied()).collect()).collect()
    }

    /// What `model`'s tensors give when they run as `spec`.
    pub fn run(&self, device: Device, model: &Model, spec: &ModelSpec) -> Found {
        self.run_shard(device, model, &Shard::whole(spec, 0..spec.layers.len()), None).0
    }

    /// What the ranks of a division give. They must agree on every sum.
    pub fn run_split(&self, device: Device, model: &Model, division: &Division) -> Found {
        let mut ranks: Vec<_> = std::thread::scope(|scope| {
            let start = |peers: Channels| {
                let shard = model.shard(division, 0..model.spec().layers.len(), peers.0);
                scope.spawn(move || self.run_shard(device, model, &shard, Some(peers)))
            };
            let threads: Vec<_> =
                Channels::between(division.portions[0].len()).into_iter().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(ranks.iter().all(|rank| !rank.1.is_empty() && rank.1 == ranks[0].1));
        ranks.swap_remove(0).0
    }

    fn run_shard(
        &self,
        device: Device,
        model: &Model,
        shard: &Shard,
        peers: Option<Channels>,
    ) -> (Found, Vec<u32>) {
        let (mut backend, mut fetched) = (device.open().unwrap(), Vec::new());
        let mut fetch = |piece: &_| Ok(model.piece(fetched.push_mut(Clone::clone(piece)))?);
        let program = build_program(&mut *backend, shard, KvType::F16, &mut fetch).unwrap();
        let pieces = shard.pieces();
        assert!(fetched.iter().all(|piece| pieces.contains(piece)) && fetched.len() == pieces.len());
        peers.into_iter().for_each(|peers| backend.join(Box::new(peers)).unwrap());

        let chunks = || self.prefill.iter().chain(&self.decode).map(|chunk| chunk.tokens.len());
        let rows = chunks().max().unwrap().next_multiple_of(128);
        let limits =
            Limits { rows, pages: chunks().sum::<usize>().div_ceil(PAGE_TOKENS), slots: 1, snapshots: 0 };
        backend.prepare(program, limits).unwrap();
        let mut tables = PageTables::new(limits, shard.spec.vocab);
        let sampling = Sampling { logprobs: Some(MAX_TOP_LOGPROBS as u8), ..Sampling::GREEDY };
        let (mut start, mut found, mut sums) = (0u32, Vec::new(), Vec::new());
        for (phase, chunks) in [(Phase::Prefill, &self.prefill), (Phase::Decode, &self.decode)] {
            for Chunk { tokens, .. } in chunks {
                let end = start + tokens.len() as u32;
                let new_pages =
                    (start.div_ceil(PAGE_TOKENS as u32)..end.div_ceil(PAGE_TOKENS as u32)).collect();
                let (tokens, draws) = (tokens.clone(), vec![sampling.into()]);
                let step =
                    Step::new(phase, vec![Sequence { slot: 0, start, tokens, new_pages, guesses: 0, draws }]);
                backend.submit(&tables.admit(&step).unwrap(), &[], &[]).unwrap();
                let output = backend.collect().unwrap();
                assert_eq!(output.faults, []);
                found.extend(output.sampled.into_iter().map(|sampled| sampled.logprobs.unwrap().top));
                sums.extend(output.sums);
                start = end;
            }
        }
        assert!(found.iter().all(|top| top.len() == MAX_TOP_LOGPROBS));
        (found, sums)
    }
}
