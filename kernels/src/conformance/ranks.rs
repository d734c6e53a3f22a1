//! The case for tensor splits: ranks on threads, held to ranks of the reference.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use fastrand::Rng;
use tandem_model::Format;
use tandem_step::Fault;
use tandem_step::Phase::{Decode, Prefill};

use super::models::{HIDDEN, SCORED};
use super::rig::{Builder, Rig, Span, VOCAB, assert_close, drawing, span};
use super::{Subject, reference};
use crate::checksum::checksum;
use crate::{Backend, Error, Op, Output, Peers, Result};

/// A channel to and from each rank, itself among them.
#[derive(Default)]
struct Channels {
    rank: usize,
    to: Vec<Sender<Vec<u32>>>,
    from: Vec<Receiver<Vec<u32>>>,
}

impl Peers for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.to.len()
    }

    fn exchange(&mut self, own: &[u32], each: &mut dyn FnMut(usize, &[u32])) -> Result<()> {
        let gone = || Error::Device("another rank has stopped".into());
        self.to.iter().try_for_each(|to| to.send(own.to_vec()).map_err(|_| gone()))?;
        for (rank, from) in self.from.iter().enumerate() {
            each(rank, &from.recv_timeout(Duration::from_secs(120)).map_err(|_| gone())?);
        }
        Ok(())
    }
}

/// Two feed-forward blocks and a head, of which the first rank has most.
fn shard(b: &mut Builder, rank: usize, shares: &[usize], poisoned: bool) {
    b.rng = Rng::with_seed(rank as u64);
    let (residual, width) = (b.program.buffer(HIDDEN), if rank == 0 { 512 } else { 256 });
    let (output, sum) = (b.program.operand(width), || Op::Sum { name: "sum".into(), residual });
    if rank == 0 {
        let table = b.stacked("table", &[(Format::Q6_K, VOCAB)], HIDDEN);
        b.program.ops.push(Op::Embed { table, scale: 16.0, output: residual });
    }
    b.program.ops.push(sum());
    for _ in 0..2 {
        let norm = if poisoned { b.poisoned_norm(HIDDEN) } else { b.norm("norm", HIDDEN) };
        let matrix = b.gated("block", [Format::Q4_K; 2], width, HIDDEN);
        let down = b.stacked("block", &[(Format::Q4_K, HIDDEN)], width);
        b.program.ops.push(Op::Gate { input: residual, norm, matrix, output });
        b.program.ops.extend([Op::Accumulate { input: output, matrix: down, residual }, sum()]);
    }
    let (norm, matrix) = (b.norm("norm", HIDDEN), b.stacked("head", &[(Format::Q6_K, shares[rank])], HIDDEN));
    b.program.ops.push(Op::Sample { input: residual, norm, matrix });
    (b.program.vocabulary_shares, b.program.output) = (shares.to_vec(), Some(residual));
}

/// One rank's outputs, and the name of its sums' kernel for prompts.
pub fn run_rank(
    mut backend: Box<dyn Backend>,
    peers: Box<dyn Peers>,
    shares: &[usize],
    poisoned: bool,
) -> (Vec<Output>, String) {
    let steps = &[
        (Prefill, vec![span(0, 0..64), span(1, 0..7)]),
        (Prefill, vec![drawing(SCORED, span(0, 64..65)), drawing(SCORED, span(1, 7..30))]),
        (Decode, vec![drawing(SCORED, span(0, 65..66))]),
        (Decode, vec![span(0, 66..67)]),
        (Decode, vec![Span { draws: vec![SCORED.into(); 4], ..span(1, 30..35) }, span(0, 67..68)]),
        (Decode, vec![drawing(SCORED, span(0, 68..84))]),
    ];
    let rank = peers.rank();
    backend.join(peers).unwrap();
    let mut rig = Rig::on(backend, 71, 4, |b| shard(b, rank, shares, poisoned));
    (
        steps.iter().map(|(phase, spans)| rig.run(*phase, spans)).collect(),
        rig.backend.kernel(usize::from(rank == 0), Prefill, 71),
    )
}

/// By rank, then step.
pub fn run(subject: &Subject, shares: &[usize], poisoned: Option<usize>) -> Vec<Vec<Output>> {
    let mut ranks: Vec<_> = (0..shares.len()).map(|rank| Channels { rank, ..Channels::default() }).collect();
    for (from, to) in (0..shares.len()).flat_map(|from| (0..shares.len()).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        ranks[from].to.push(sender);
        ranks[to].from.push(receiver);
    }
    std::thread::scope(|scope| {
        let start = |channels: Channels| {
            let (poisoned, backend) = (poisoned == Some(channels.rank), (subject.open)());
            scope.spawn(move || run_rank(backend, Box::new(channels), shares, poisoned).0)
        };
        let threads: Vec<_> = ranks.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn sums_over_ranks(subject: &Subject) {
    for shares in [&[656, 347][..], &[400, 256, 347]] {
        let [found, wanted] = [subject, &reference()].map(|subject| run(subject, shares, None));
        for (rank, step) in
            (0..shares.len()).flat_map(|rank| (0..found[0].len()).map(move |step| (rank, step)))
        {
            let (output, first, wanted) = (&found[rank][step], &found[0][step], &wanted[rank][step]);
            let label = format!("rank {rank} of {}, step {step}", shares.len());
            assert_close(output, wanted, HIDDEN, subject.model_tolerance(), &label);
            assert!(output.rows == first.rows && output.sums == first.sums, "{label}");
            assert_eq!((output.sums.len(), output.sums[2]), (3, checksum(&output.rows)), "{label}");
            for (found, wanted) in output.sampled.iter().zip(&wanted.sampled) {
                let [found, wanted] = [found, wanted].map(|sampled| &sampled.logprobs.as_ref().unwrap().top);
                let same = found.iter().find(|top| top.0 == wanted[0].0);
                assert!(
                    same.is_some_and(|top| (top.1 - wanted[0].1).abs() < 0.1),
                    "{label}: {found:?}, not {wanted:?}"
                );
            }
        }
    }
    // Every rank refuses a value that is not finite, and only the one that made it names its own weights.
    for (rank, outputs) in run(subject, &[656, 347], Some(1)).into_iter().enumerate() {
        let site = if rank == 1 { "block" } else { "sum" };
        outputs
            .iter()
            .for_each(|output| assert_eq!(output.faults, [Fault::NotFinite(site.into())], "rank {rank}"));
    }
}
