//! The ranks of one stage, and the all-gather between them.
//!
//! Each pair of ranks has a way of its own: a ring in memory if they are on one host, and QUIC if not. A rank pushes
//! and pulls on all of its ways in turn, so a message may be larger than a ring.

mod pairing;
mod peer;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use pairing::{Meetings, Pair};
use peer::{Message, Peer};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{LinkError, Node, frame};

/// Ranks that run in step meet within this.
const SPIN: Duration = Duration::from_micros(5);
/// Until then a rank stays awake, as waking costs tens of microseconds, but lets any other thread have its core.
const YIELD: Duration = Duration::from_micros(500);
/// For a rank that is alive but does not come. It may be fetching its weights.
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupId {
    pub plan: u64,
    pub stage: u32,
    /// Groups that differ only in this have the same ranks, and are independent.
    pub lane: u8,
}

/// One rank's end of a group. Dropping it fails the others' exchanges, once they have had what it sent.
pub struct Group {
    rank: usize,
    /// The other ranks, in order.
    peers: Vec<Peer>,
    exchanges: u32,
    closer: Closer,
}

/// Fails a group's exchanges from another thread, on every rank.
#[derive(Clone)]
pub struct Closer(Arc<watch::Sender<bool>>);

impl Closer {
    pub fn close(&self) {
        self.0.send_replace(true);
    }
}

impl Node {
    /// Joins a group whose ranks take links at `addresses`, or in this process. It connects in the background.
    pub fn group(&self, id: GroupId, rank: usize, addresses: &[Option<SocketAddr>]) -> Group {
        let closer = Closer(Arc::default());
        let others = addresses.iter().enumerate().filter(|&(other, _)| other != rank);
        let peers = others.map(|(other, &address)| {
            let pair = Pair { group: id, low: rank.min(other), high: rank.max(other) };
            Peer::new(other, self.pair(pair, rank, self.elsewhere(address), closer.0.subscribe()))
        });
        Group { rank, peers: peers.collect(), exchanges: 0, closer }
    }
}

impl Group {
    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> usize {
        self.peers.len() + 1
    }

    pub fn closer(&self) -> Closer {
        self.closer.clone()
    }

    /// What carries the words to each other rank. It is known after the first exchange.
    pub fn media(&self) -> Vec<&'static str> {
        self.peers.iter().map(Peer::medium).collect()
    }

    /// Gives `own` to every other rank, and calls `each` with every rank's words in order, this one's among them.
    /// All ranks make the same exchanges, though their lengths may differ. One failure closes the group.
    pub fn exchange(&mut self, own: &[u32], each: &mut dyn FnMut(usize, &[u32])) -> Result<(), LinkError> {
        self.gather(own, Some(PATIENCE), each)
    }

    /// An exchange that waits for as long as the other ranks live, as for work that may never come.
    pub fn exchange_when_ready(
        &mut self,
        own: &[u32],
        each: &mut dyn FnMut(usize, &[u32]),
    ) -> Result<(), LinkError> {
        self.gather(own, None, each)
    }

    fn gather(
        &mut self,
        own: &[u32],
        patience: Option<Duration>,
        each: &mut dyn FnMut(usize, &[u32]),
    ) -> Result<(), LinkError> {
        self.swap(own, patience).inspect_err(|_| self.closer.close())?;
        let (before, after) = self.peers.split_at(self.rank);
        before.iter().for_each(|peer| each(peer.rank, peer.words()));
        each(self.rank, own);
        after.iter().for_each(|peer| each(peer.rank, peer.words()));
        Ok(())
    }

    fn swap(&mut self, own: &[u32], patience: Option<Duration>) -> Result<(), LinkError> {
        frame::check_size(0, own.len())?;
        let message =
            Message { number: self.exchanges, words: own, header: OnceCell::new(), copy: OnceCell::new() };
        self.exchanges = self.exchanges.wrapping_add(1);
        self.peers.iter_mut().for_each(Peer::begin);
        let mut stalled = None;
        loop {
            if *self.closer.0.borrow() {
                return Err(LinkError::Closed);
            }
            let moved = self.advance(&message)?;
            let Some(late) = self.peers.iter().find(|peer| !peer.is_done()) else { return Ok(()) };
            if moved {
                stalled = None;
                continue;
            }
            match stalled.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < YIELD => std::thread::yield_now(),
                waited if patience.is_some_and(|patience| waited >= patience) => {
                    return Err(late.failure(format!("it has not answered for {} s", waited.as_secs())));
                }
                waited => {
                    if self.sleep(&message, patience.map(|patience| patience - waited))? {
                        stalled = None;
                    }
                }
            }
        }
    }

    /// Returns whether anything moved.
    fn advance(&mut self, message: &Message) -> Result<bool, LinkError> {
        self.peers.iter_mut().try_fold(false, |moved, peer| Ok(moved | peer.advance(message)?))
    }

    /// Waits for a bell, unless something moves after the bells have been asked for, which it then returns.
    fn sleep(&mut self, message: &Message, limit: Option<Duration>) -> Result<bool, LinkError> {
        self.peers.iter_mut().for_each(Peer::ask_for_bell);
        if self.advance(message)? {
            return Ok(true);
        }
        let bells = self.peers.iter().filter(|peer| !peer.is_done()).filter_map(Peer::bell);
        let mut bells: Vec<_> = bells.map(|bell| PollFd::new(bell.socket(), PollFlags::IN)).collect();
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        match rustix::event::poll(&mut bells, limit.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(false),
            Err(error) => Err(LinkError::broken(error)),
        }
    }
}
