//! The ranks of one stage. The first takes the frames, and the others do whatever it does.

use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tandem_kernels::Peers;
use tandem_step::{Fault, Step};
use tandem_transport::{Closer, Group, GroupId, Node};

use crate::{Error, Result};

/// What the first rank is about to do with its backend.
#[derive(Serialize, Deserialize)]
pub(crate) enum Cue {
    Submit(Step),
    Collect,
}

/// How a step went on one rank.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub faults: Vec<Fault>,
    pub sums: Vec<u32>,
    pub queue_depth: usize,
}

/// The way for sums, which the backend owns.
pub(crate) struct Sums(Group);

/// The way for cues and verdicts.
pub(crate) struct Ranks(Group);

/// Joins the stage whose first rank has `seat`. The closers wake every rank from any wait.
pub(crate) fn join(
    node: &Node,
    plan: u64,
    seat: u32,
    rank: usize,
    addresses: &[Option<SocketAddr>],
) -> (Sums, Ranks, [Closer; 2]) {
    let [sums, ranks] = [0, 1].map(|lane| node.group(GroupId { plan, stage: seat, lane }, rank, addresses));
    let closers = [sums.closer(), ranks.closer()];
    (Sums(sums), Ranks(ranks), closers)
}

impl Peers for Sums {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn exchange(&mut self, own: &[u32], each: &mut dyn FnMut(usize, &[u32])) -> tandem_kernels::Result<()> {
        self.0.exchange(own, each).map_err(|error| tandem_kernels::Error::Device(error.to_string()))
    }
}

impl Ranks {
    pub fn is_alone(&self) -> bool {
        self.0.ranks() == 1
    }

    /// Every rank's message, in order. It waits for as long as they all live.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, own: T) -> Result<Vec<T>> {
        if self.is_alone() {
            return Ok(vec![own]);
        }
        let mut bytes = postcard::to_vec(&own).expect("it is plain data");
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let mut all = Vec::new();
        self.0.exchange_when_ready(&bytemuck::pod_collect_to_vec(&bytes), &mut |_, words| {
            all.push(postcard::from_bytes(bytemuck::cast_slice(words)));
        })?;
        all.into_iter().collect::<Result<_, _>>().map_err(|_| out_of_turn())
    }

    /// The first rank gives a cue, and the others wait for it.
    pub fn cue(&mut self, cue: Option<Cue>) -> Result<Cue> {
        self.gather(cue)?.swap_remove(0).ok_or_else(out_of_turn)
    }
}

fn out_of_turn() -> Error {
    Error::Other("another rank of this stage spoke out of turn".into())
}

/// The faults to report, each with its rank. `sums` names the sums, if they are checked.
pub(crate) fn blame(verdicts: &[Verdict], sums: &[String]) -> Vec<(usize, Fault)> {
    let mut faults = (verdicts.iter().enumerate())
        .flat_map(|(rank, verdict)| verdict.faults.iter().map(move |fault| (rank, fault.clone())));
    let damage = Vec::from_iter(faults.clone().filter(|(_, fault)| !matches!(fault, Fault::NotFinite(_))));
    let dissent = || {
        sums.iter().enumerate().find_map(|(index, name)| {
            let sum = |rank: usize| verdicts[rank].sums.get(index);
            let votes = |&rank: &usize| (0..verdicts.len()).filter(|&other| sum(other) == sum(rank)).count();
            let rank = (0..verdicts.len()).rev().min_by_key(votes)?;
            (votes(&rank) < verdicts.len()).then(|| (rank, Fault::Sum(name.clone())))
        })
    };
    // A value that is not finite spreads to every rank, and its bits may differ there, so it says least.
    if damage.is_empty() { Vec::from_iter(faults.next().or_else(dissent)) } else { damage }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blamed(verdicts: &[(&[Fault], [u32; 2])]) -> Vec<(usize, Fault)> {
        let verdict = |(faults, sums): &(&[Fault], [u32; 2])| Verdict {
            faults: faults.to_vec(),
            sums: sums.to_vec(),
            queue_depth: 1,
        };
        blame(&Vec::from_iter(verdicts.iter().map(verdict)), &["input".into(), "blk.0.ffn".into()])
    }

    #[test]
    fn the_odd_one_out_is_blamed_for_a_sum() {
        let sum = |rank| [(rank, Fault::Sum("blk.0.ffn".into()))];
        assert_eq!(blamed(&[(&[], [1, 2]), (&[], [1, 2])]), []);
        assert_eq!(blamed(&[(&[], [1, 2]), (&[], [1, 3])]), sum(1));
        assert_eq!(blamed(&[(&[], [1, 3]), (&[], [1, 2]), (&[], [1, 2])]), sum(0));
    }

    #[test]
    fn damage_is_blamed_before_the_overflow_that_it_causes() {
        let (overflow, damage) = ([Fault::NotFinite("output".into())], [Fault::Weights("w".into())]);
        assert_eq!(blamed(&[(&overflow, [1, 2]), (&damage, [1, 3])]), [(1, damage[0].clone())]);
        assert_eq!(blamed(&[(&damage, [1, 2]), (&damage, [1, 2])]).len(), 2);
    }
}
