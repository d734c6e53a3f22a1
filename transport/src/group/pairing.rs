//! How two ranks find each other, and the task that then watches over their way. The lower rank calls on the higher.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};

use super::{GroupId, PATIENCE};
use crate::bell::Bell;
use crate::node::Purpose;
use crate::quic::{NETWORK, Wire};
use crate::ring::Ring;
use crate::{LinkError, Node, frame};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Pair {
    pub group: GroupId,
    pub low: usize,
    pub high: usize,
}

/// An exchange's number, and one rank's words.
pub(super) type Parcel = (u32, Arc<[u32]>);

pub(super) enum Event {
    Near(Ring),
    Far(mpsc::UnboundedSender<Parcel>),
    Words(u32, Vec<u32>),
    Failed(LinkError),
}

/// The news of one pair. The bell rings for each event.
pub(super) struct Events {
    pub queue: std::sync::mpsc::Receiver<Event>,
    pub bell: Bell,
    /// Tells the task when the rank has gone.
    _alive: oneshot::Sender<()>,
}

enum Way {
    /// Between processes, the connection stays as a sign of life.
    Near(Ring, Option<Wire>),
    Far(Wire),
}

struct Meeting {
    since: Instant,
    low: Option<oneshot::Sender<Way>>,
    high: Option<oneshot::Receiver<Way>>,
}

/// Where the higher rank of each pair picks up its end of the way. Either rank may be there first.
#[derive(Default)]
pub(crate) struct Meetings(Mutex<HashMap<Pair, Meeting>>);

impl Meetings {
    fn attend<T>(&self, pair: Pair, take: impl FnOnce(&mut Meeting) -> Option<T>) -> Result<T, LinkError> {
        let mut meetings = self.0.lock().unwrap();
        meetings.retain(|_, Meeting { since, low, high }| {
            (low.is_some() || high.is_some()) && since.elapsed() < PATIENCE
        });
        let meeting = meetings.entry(pair).or_insert_with(|| {
            let (low, high) = oneshot::channel();
            Meeting { since: Instant::now(), low: Some(low), high: Some(high) }
        });
        take(meeting).ok_or_else(|| LinkError::Broken("two workers were given one rank".into()))
    }

    fn leave(&self, pair: Pair, way: Way) -> Result<(), LinkError> {
        // If the higher rank has gone, dropping its end says so.
        self.attend(pair, |meeting| meeting.low.take()).map(|high| drop(high.send(way)))
    }

    pub fn receive(&self, pair: Pair, ring: Option<Ring>, wire: Wire) -> Result<(), LinkError> {
        self.leave(pair, Way::of(ring, wire))
    }
}

impl Node {
    pub(super) fn pair(
        &self,
        pair: Pair,
        rank: usize,
        address: Option<SocketAddr>,
        mut closed: watch::Receiver<bool>,
    ) -> Result<Events, LinkError> {
        let [bell, clapper] = Bell::pair().map_err(LinkError::broken)?;
        let ((sender, queue), (alive, gone)) = (std::sync::mpsc::channel(), oneshot::channel());
        let tell = move |event| {
            sender.send(event).ok();
            clapper.ring();
        };
        let node = self.clone();
        NETWORK.spawn(async move {
            // A call is never given up half-way, so that the other rank learns if this one has gone.
            let called = if rank == pair.low { Some(node.call(pair, address).await) } else { None };
            let mut gone = gone;
            let run = async {
                let way = match called {
                    Some(way) => way?,
                    None => tokio::select! {
                        way = node.meetings.attend(pair, |meeting| meeting.high.take())? => {
                            way.map_err(|_| LinkError::Broken("it never called".into()))?
                        }
                        _ = &mut gone => return Ok(()),
                    },
                };
                way.keep(&tell, gone).await
            };
            let closing = async {
                if closed.wait_for(|&closed| closed).await.is_err() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                biased;
                result = run => result.unwrap_or_else(|error| tell(Event::Failed(error))),
                () = closing => tell(Event::Failed(LinkError::Closed)),
            }
        });
        Ok(Events { queue, bell, _alive: alive })
    }

    async fn call(&self, pair: Pair, address: Option<SocketAddr>) -> Result<Way, LinkError> {
        let Some(address) = address else {
            let [own, other] = Ring::pair().map_err(LinkError::broken)?;
            return self.meetings.leave(pair, Way::Near(other, None)).map(|()| Way::Near(own, None));
        };
        let (wire, ring) = self.dial_near(address, |offer| Purpose::Pair(pair, offer)).await?;
        Ok(Way::of(ring, wire))
    }
}

struct HangUp(Arc<Bell>);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.hang_up();
    }
}

impl Way {
    fn of(ring: Option<Ring>, wire: Wire) -> Self {
        match ring {
            Some(ring) => Self::Near(ring, Some(wire)),
            None => Self::Far(wire),
        }
    }

    /// Hands the way to its rank, and serves it until either rank has gone. Dropping this wakes both.
    async fn keep(self, tell: &impl Fn(Event), gone: oneshot::Receiver<()>) -> Result<(), LinkError> {
        match self {
            Self::Near(ring, wire) => {
                let _hang_up = HangUp(ring.bell.clone());
                tell(Event::Near(ring));
                match wire {
                    Some(wire) => tokio::select! { _ = gone => (), _ = wire.connection.closed() => () },
                    None => drop(gone.await),
                }
                Ok(())
            }
            Self::Far(Wire { mut send, mut receive, connection: _connection }) => {
                let (sender, mut parcels) = mpsc::unbounded_channel::<Parcel>();
                tell(Event::Far(sender));
                let write = async {
                    while let Some((number, words)) = parcels.recv().await {
                        if frame::write(&mut send, &number, &words).await.is_err() {
                            // Reading finds the cause, after all that had arrived.
                            std::future::pending::<()>().await;
                        }
                    }
                    // The connection must outlive the last words' way there.
                    send.finish().ok();
                    send.stopped().await.ok();
                };
                let read = async {
                    loop {
                        let (number, words) = frame::read(&mut receive).await?;
                        tell(Event::Words(number, words));
                    }
                };
                tokio::select! { () = write => Ok(()), result = read => result }
            }
        }
    }
}
