//! The prefix cache: which pages and recurrent states a request can start from, and which it leaves behind.

use tandem_step::{PAGE_TOKENS, StateCopy};

use super::job::Job;
use super::store::{Entry, Key, Store};
use super::{Running, Shape};

/// Tokens between snapshots that no boundary asks for.
const PROMPT_INTERVAL: usize = 4096;
const ANSWER_INTERVAL: usize = 256;

/// The end of a page at which a request wants a snapshot.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub position: usize,
    /// How much likelier it is to be used than one at an interval.
    pub rank: u64,
}

impl Mark {
    /// The next turn parts from this one at the last boundary, a retry at the one before, and another
    /// conversation at the first.
    fn of(job: &Job) -> impl Iterator<Item = Self> {
        let inside = job.boundaries.iter().filter(|&&boundary| boundary >= PAGE_TOKENS);
        let ranked = inside.clone().rev().zip([2, 1]).chain(inside.take(1).zip([1]));
        ranked.map(|(&boundary, rank)| Self {
            position: boundary.min(job.prompt - 1) / PAGE_TOKENS * PAGE_TOKENS,
            rank,
        })
    }
}

/// A snapshot that a step in flight takes.
pub(super) struct Snapshot {
    pub key: Key,
    pub entry: Entry,
    value: u64,
}

/// Where a request can start.
pub(super) struct Match {
    pub pages: Vec<Entry>,
    state: Option<Entry>,
}

#[derive(Default)]
pub(super) struct Prefixes {
    pub pages: Store,
    pub snapshots: Store,
    shape: Shape,
    /// Pages are valued by when they were last used, and snapshots by how many requests had started by then.
    uses: u64,
    starts: u64,
}

fn entry(job: &Job, page: usize, place: u32, step: u64) -> Entry {
    Entry { place, prefilled: job.prefilled.min((page + 1) * PAGE_TOKENS), step }
}

impl Prefixes {
    pub fn new(shape: Shape) -> Self {
        Self {
            pages: Store::new(shape.pages),
            snapshots: Store::new(shape.snapshots),
            shape,
            uses: 0,
            starts: 0,
        }
    }

    /// Whether one request can start from what another has read.
    pub fn can_share(&self) -> bool {
        !self.shape.recurrent || self.shape.snapshots > 0
    }

    /// A new request takes any rounding of its prompt. A replay takes only what repeats its bits.
    pub fn find(&self, job: &Job) -> Match {
        let any_rounding = job.cached.unwrap_or(job.prefilled) / PAGE_TOKENS;
        let usable = |store: &Store, page: usize| {
            let own = entry(job, page, 0, 0).prefilled;
            store.find(&job.keys[page]).filter(|found| page < any_rounding || found.prefilled == own)
        };
        let most = (job.told - 1) / PAGE_TOKENS;
        let mut pages: Vec<_> = (0..most).map_while(|page| usable(&self.pages, page)).collect();
        if !self.shape.recurrent {
            return Match { pages, state: None };
        }
        let last = (0..pages.len()).rev().find_map(|page| Some((page + 1, usable(&self.snapshots, page)?)));
        pages.truncate(last.map_or(0, |(count, _)| count));
        Match { pages, state: last.map(|(_, state)| state) }
    }

    /// Starts a request from what was found for it.
    pub fn start(&mut self, mut job: Job, slot: u32, Match { pages, state }: Match) -> Running {
        self.starts += 1;
        let position = pages.len() * PAGE_TOKENS;
        let mut marks: Vec<_> = Mark::of(&job).filter(|_| self.shape.snapshots > 0).collect();
        pages.iter().for_each(|page| self.pages.hold(page.place));
        if let Some(state) = state {
            self.snapshots.hold(state.place);
            let value = self.value(rank(&marks, position).unwrap_or(0).max(1));
            self.snapshots.publish(job.keys[pages.len() - 1], state, value);
        }
        marks.retain(|mark| mark.position > position);
        let inherited = pages.iter().chain(&state).map(|entry| entry.step).max().unwrap_or(0);
        job.history.computed = job.history.computed.map(|step| step.max(inherited));
        job.cached.get_or_insert(position);
        Running {
            job,
            slot,
            pages: pages.iter().map(|page| page.place).collect(),
            sent: position,
            done: position,
            named: 0,
            last_step: 0,
            guessing: false,
            awaits_draft: false,
            restore: state.map(|state| state.place),
            marks,
            last_snapshot: position,
        }
    }

    fn value(&self, rank: u64) -> u64 {
        self.starts + rank * self.shape.snapshots as u64
    }

    /// Before a request's next rows: the copy that restores its state, or one that keeps it.
    pub fn copy(&mut self, running: &mut Running, step: u64) -> Option<(StateCopy, Option<Snapshot>)> {
        let (slot, first, position) = (running.slot, self.shape.slots as u32, running.sent);
        if let Some(place) = running.restore.take() {
            self.snapshots.release(place);
            return Some((StateCopy { from: first + place, to: slot }, None));
        }
        let job = &running.job;
        let interval = if position <= job.prompt { PROMPT_INTERVAL } else { ANSWER_INTERVAL };
        let due = position.is_multiple_of(PAGE_TOKENS) && position >= running.last_snapshot + interval;
        let value = self.value(rank(&running.marks, position).or(due.then_some(0))?);
        let page = position / PAGE_TOKENS - 1;
        let key = *job.keys.get(page).filter(|_| job.prefilled > 0)?;
        let place = self.snapshots.take(value)?;
        running.last_snapshot = position;
        let snapshot = Snapshot { key, entry: entry(job, page, place, step), value };
        Some((StateCopy { from: slot, to: first + place }, Some(snapshot)))
    }

    pub fn keep(&mut self, Snapshot { key, entry, value }: Snapshot) {
        self.snapshots.publish(key, entry, value);
        self.snapshots.release(entry.place);
    }

    /// Offers a request's full pages from `position` on. The first is the last to be evicted, as the others
    /// are no use without it.
    pub fn publish(&mut self, running: &Running, position: usize) {
        let Running { job, pages, done, .. } = running;
        // A scored prompt is rounded as no other request's is.
        if job.prefilled > 0 && self.can_share() {
            let step = job.history.computed[0].max(job.history.computed[1]);
            for page in (position / PAGE_TOKENS..done / PAGE_TOKENS).rev() {
                self.uses += 1;
                self.pages.publish(job.keys[page], entry(job, page, pages[page], step), self.uses);
            }
        }
    }

    pub fn release(&mut self, running: Running) -> Job {
        self.publish(&running, 0);
        running.pages.iter().for_each(|&page| self.pages.release(page));
        running.restore.iter().for_each(|&place| self.snapshots.release(place));
        running.job
    }
}

fn rank(marks: &[Mark], position: usize) -> Option<u64> {
    marks.iter().filter(|mark| mark.position == position).map(|mark| mark.rank).max()
}
