//! One rank's progress with one other rank through an exchange.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::mpsc::TryRecvError;

use bytemuck::{cast_slice, cast_slice_mut};
use tokio::sync::mpsc;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::pairing::{Event, Events, Parcel};
use crate::bell::Bell;
use crate::ring::Ring;
use crate::{LinkError, frame};

/// In a ring, a message starts with its number, its length and the two halves of its hash.
type Header = [u32; 4];
const HEADER_BYTES: usize = size_of::<Header>();

fn header(number: u32, words: &[u32]) -> Header {
    let hash = xxh3_64_with_seed(cast_slice(words), number.into());
    [number, words.len() as u32, hash as u32, (hash >> 32) as u32]
}

/// What a rank sends in one exchange. Each way's form of it is made once.
pub(super) struct Message<'a> {
    pub number: u32,
    pub words: &'a [u32],
    pub header: OnceCell<Header>,
    pub copy: OnceCell<Arc<[u32]>>,
}

enum Way {
    Unknown,
    Near(Ring),
    Far(mpsc::UnboundedSender<Parcel>),
}

pub(super) struct Peer {
    pub rank: usize,
    events: Result<Events, LinkError>,
    way: Way,
    /// Whether the other end of its ring has gone. What it wrote may still be there.
    gone: bool,
    /// Bytes through the ring, with the header's.
    pushed: usize,
    pulled: usize,
    sent: bool,
    received: bool,
    header: Header,
    /// In a ring's case it only grows, and the header says how much of it counts.
    words: Vec<u32>,
}

impl Peer {
    pub fn new(rank: usize, events: Result<Events, LinkError>) -> Self {
        let (way, header, words) = (Way::Unknown, Header::default(), Vec::new());
        Self {
            rank,
            events,
            way,
            gone: false,
            pushed: 0,
            pulled: 0,
            sent: false,
            received: false,
            header,
            words,
        }
    }

    pub fn medium(&self) -> &'static str {
        match &self.way {
            Way::Unknown => "nothing yet",
            Way::Near(ring) => ring.medium,
            Way::Far(_) => "QUIC",
        }
    }

    pub fn begin(&mut self) {
        (self.pushed, self.pulled, self.sent, self.received) = (0, 0, false, false);
    }

    pub fn is_done(&self) -> bool {
        self.sent && self.received
    }

    pub fn words(&self) -> &[u32] {
        &self.words[..self.header[1] as usize]
    }

    pub fn failure(&self, cause: impl ToString) -> LinkError {
        LinkError::Rank { rank: self.rank, cause: cause.to_string() }
    }

    pub fn bell(&self) -> Option<&Bell> {
        match &self.way {
            Way::Near(ring) => Some(&ring.bell),
            _ => self.events.as_ref().ok().map(|events| &events.bell),
        }
    }

    pub fn ask_for_bell(&mut self) {
        let there = self.bell().is_some_and(Bell::silence);
        if let Way::Near(ring) = &self.way {
            ring.ask_for_bell();
            self.gone = !there;
        }
    }

    /// Does what can be done without waiting, and returns whether that was anything.
    pub fn advance(&mut self, message: &Message) -> Result<bool, LinkError> {
        if self.is_done() {
            return Ok(false);
        }
        let moved = match &self.way {
            Way::Near(_) => self.through_ring(message),
            Way::Far(parcels) if !self.sent => {
                // If the task has ended, an event says why.
                parcels
                    .send((message.number, message.copy.get_or_init(|| message.words.into()).clone()))
                    .ok();
                self.sent = true;
                Ok(true)
            }
            Way::Far(_) | Way::Unknown => self.take_event(message.number),
        };
        moved.map_err(|cause| self.failure(cause))
    }

    fn take_event(&mut self, due: u32) -> Result<bool, String> {
        match self.events.as_ref().map_err(ToString::to_string)?.queue.try_recv() {
            Ok(Event::Near(ring)) => self.way = Way::Near(ring),
            Ok(Event::Far(parcels)) => self.way = Way::Far(parcels),
            Ok(Event::Words(number, words)) => {
                in_order(number, due)?;
                (self.header[1], self.words, self.received) = (words.len() as u32, words, true);
            }
            Ok(Event::Failed(error)) => return Err(error.to_string()),
            Err(TryRecvError::Empty) => return Ok(false),
            Err(TryRecvError::Disconnected) => return Err(LEFT.into()),
        }
        Ok(true)
    }

    fn through_ring(&mut self, message: &Message) -> Result<bool, String> {
        let Way::Near(ring) = &mut self.way else { return Ok(false) };
        let before = self.pushed + self.pulled;
        if self.pushed < HEADER_BYTES {
            let header = message.header.get_or_init(|| header(message.number, message.words));
            self.pushed += ring.push(&cast_slice(header)[self.pushed..]);
        }
        if !self.sent && self.pushed >= HEADER_BYTES {
            self.pushed += ring.push(&cast_slice(message.words)[self.pushed - HEADER_BYTES..]);
            self.sent = self.pushed == HEADER_BYTES + size_of_val(message.words);
        }
        if self.pulled < HEADER_BYTES {
            self.pulled += ring.pull(&mut cast_slice_mut(&mut self.header)[self.pulled..]);
        }
        if !self.received && self.pulled >= HEADER_BYTES {
            let (number, length) = (self.header[0], self.header[1] as usize);
            in_order(number, message.number)?;
            frame::check_size(0, length).map_err(|error| error.to_string())?;
            self.words.resize(length.max(self.words.len()), 0);
            self.pulled +=
                ring.pull(&mut cast_slice_mut(&mut self.words[..length])[self.pulled - HEADER_BYTES..]);
            self.received = self.pulled == HEADER_BYTES + 4 * length;
            if self.received && header(number, &self.words[..length]) != self.header {
                return Err(LinkError::mismatch().to_string());
            }
        }
        let moved = self.pushed + self.pulled > before;
        if self.gone && !moved { Err(LEFT.into()) } else { Ok(moved) }
    }
}

const LEFT: &str = "it has left";

fn in_order(number: u32, due: u32) -> Result<(), String> {
    (number == due).ok_or_else(|| format!("exchange {number} came where exchange {due} was due"))
}
