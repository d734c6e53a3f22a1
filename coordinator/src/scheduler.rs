//! Turns requests into steps, and steps' results into tokens. It owns the slots and the KV pages.
//!
//! Steps pass through every stage in order, so a page that is freed while steps are in flight can be handed
//! out again at once: whatever still writes to it runs first.

mod forming;
mod guessing;
mod head;
mod job;
mod lookup;
mod pace;
mod prefix;
mod repair;
mod results;
mod store;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tandem_step::{DECODE_ROWS, PAGE_TOKENS, Phase};

use self::head::HeadRecord;
use self::job::Job;
pub(crate) use self::job::RequestId;
use self::pace::{DecodeCost, PrefillCost};
use self::prefix::{Mark, Prefixes, Snapshot};
pub(crate) use self::repair::Oldest;
use crate::{Event, Incident, Load, Request, RequestError, Totals};

/// Requests that run at one time, unless memory or the settings say otherwise.
pub const SLOTS: usize = DECODE_ROWS;
/// Requests that may wait for a slot or for pages.
pub(crate) const MAX_QUEUED: usize = 1024;
/// The request that proves a plan. No other starts while it is open.
pub(crate) const PROBE: RequestId = 0;

/// What the scheduler knows of a plan and its model. The default is no plan.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shape {
    pub stages: usize,
    pub rows: usize,
    pub pages: usize,
    pub slots: usize,
    pub snapshots: usize,
    pub context: usize,
    pub vocab: usize,
    pub recurrent: bool,
    pub speculate: bool,
    /// The last stage runs the model's prediction head.
    pub drafts: bool,
}

struct Running {
    job: Job,
    slot: u32,
    pages: Vec<u32>,
    /// Positions that have gone into a step, not counting guesses.
    sent: usize,
    /// Positions that have come back with a clean verdict.
    done: usize,
    /// The pages that every stage is known to have in the slot's table. Stages skip a faulted step.
    named: usize,
    last_step: u64,
    /// Guesses are in flight, so its next position is not known.
    guessing: bool,
    /// Its last step is to bring a draft.
    awaits_draft: bool,
    /// The snapshot that its first step starts from.
    restore: Option<u32>,
    marks: Vec<Mark>,
    last_snapshot: usize,
}

/// A step in flight.
struct Flight {
    /// Counted from one, over all plans.
    number: u64,
    phase: Phase,
    parts: Vec<Part>,
    snapshots: Vec<Snapshot>,
    sent: Duration,
    /// Then its time says nothing of its own cost.
    behind_prefill: bool,
    /// It follows a faulted step, and nothing of it is used.
    void: bool,
}

/// One sequence of a step in flight.
struct Part {
    /// `None` once the request has given up its slot.
    request: Option<RequestId>,
    /// The guesses follow these.
    rows: Range<usize>,
    guesses: Vec<u32>,
    draws: usize,
}

pub(crate) struct Scheduler {
    shape: Shape,
    /// Oldest first, as is the queue.
    running: Vec<Running>,
    queue: VecDeque<Job>,
    prefixes: Prefixes,
    flights: VecDeque<Flight>,
    steps: u64,
    prefill_steps: u64,
    /// Of this plan.
    first_step: u64,
    /// The latest steps that came back with a fault.
    faulted: Vec<u64>,
    last_phase: Phase,
    last_return: Duration,
    prefill_cost: PrefillCost,
    decode_cost: DecodeCost,
    head: HeadRecord,
    pub totals: Totals,
    /// For clients, in order.
    pub events: Vec<(RequestId, Result<Event, RequestError>)>,
}

impl Scheduler {
    pub fn new() -> Self {
        Self {
            shape: Shape::default(),
            running: Vec::new(),
            queue: VecDeque::new(),
            prefixes: Prefixes::default(),
            flights: VecDeque::new(),
            steps: 0,
            prefill_steps: 0,
            first_step: 1,
            faulted: Vec::new(),
            last_phase: Phase::Decode,
            last_return: Duration::ZERO,
            prefill_cost: PrefillCost::default(),
            decode_cost: DecodeCost::default(),
            head: HeadRecord::default(),
            totals: Totals::default(),
            events: Vec::new(),
        }
    }

    /// The plan is gone. Requests wait for the next, and more may join them.
    pub fn halt(&mut self, incident: Option<&Incident>) {
        self.cancel(PROBE);
        self.rebuild_all(incident);
        self.flights.clear();
        self.shape = Shape { context: self.shape.context, vocab: self.shape.vocab, ..Shape::default() };
        self.prefixes = Prefixes::default();
    }

    pub fn resume(&mut self, shape: Shape) {
        (self.shape, self.prefixes, self.first_step) = (shape, Prefixes::new(shape), self.steps + 1);
        (self.prefill_cost, self.decode_cost, self.head) = Default::default();
        let context = shape.context;
        let cause = format!("the workers have changed, and now hold a context of only {context} tokens");
        self.fail_queued(|tokens| tokens >= context, &RequestError::Failed(cause));
    }

    /// Ends the waiting requests whose length in tokens `doomed` picks.
    pub fn fail_queued(&mut self, doomed: impl Fn(usize) -> bool, error: &RequestError) {
        let ids = Vec::from_iter(self.queue.iter().filter(|job| doomed(job.tokens.len())).map(|job| job.id));
        ids.into_iter().for_each(|id| self.fail(id, error.clone()));
    }

    /// The context that the longest open request needs to go on.
    pub fn needed_context(&self) -> usize {
        let jobs = self.running.iter().map(|running| &running.job).chain(&self.queue);
        jobs.map(|job| job.tokens.len() + 1).max().unwrap_or(0)
    }

    pub fn submit(&mut self, id: RequestId, request: Request) -> Result<(), RequestError> {
        if self.queue.len() >= MAX_QUEUED && id != PROBE {
            return Err(RequestError::Busy(self.queue.len()));
        }
        self.enqueue(Job::new(id, request, self.shape.context, self.shape.vocab)?);
        Ok(())
    }

    fn enqueue(&mut self, job: Job) {
        self.queue.insert(self.queue.partition_point(|other| other.id < job.id), job);
    }

    pub fn cancel(&mut self, id: RequestId) {
        match self.running.iter().position(|running| running.job.id == id) {
            Some(index) => drop(self.evict(index)),
            None => self.queue.retain(|job| job.id != id),
        }
    }

    pub fn fail(&mut self, id: RequestId, error: RequestError) {
        self.cancel(id);
        self.events.push((id, Err(error)));
    }

    fn running_mut(&mut self, id: RequestId) -> Option<&mut Running> {
        self.running.iter_mut().find(|running| running.job.id == id)
    }

    fn evict(&mut self, index: usize) -> Job {
        let job = self.prefixes.release(self.running.remove(index));
        for part in self.flights.iter_mut().flat_map(|flight| &mut flight.parts) {
            part.request.take_if(|id| *id == job.id);
        }
        job
    }

    fn requeue(&mut self, index: usize) {
        let job = self.evict(index);
        self.enqueue(job);
    }

    pub fn load(&self) -> Load {
        let (Shape { slots, pages, snapshots, .. }, prefixes) = (self.shape, &self.prefixes);
        Load {
            running: self.running.len(),
            queued: self.queue.len(),
            slots,
            pages_used: pages - prefixes.pages.unheld(),
            pages_cached: prefixes.pages.cached(),
            pages,
            snapshots_cached: prefixes.snapshots.cached(),
            snapshots,
        }
    }

    pub fn is_idle(&self) -> bool {
        let idle = self.running.is_empty() && self.queue.is_empty() && self.flights.is_empty();
        debug_assert!(!idle || self.prefixes.pages.is_at_rest() && self.prefixes.snapshots.is_at_rest());
        idle
    }

    /// Gives a request pages for `positions`, as far as there are any.
    fn grow(&mut self, index: usize, positions: usize) -> bool {
        let pages = &mut self.running[index].pages;
        while pages.len() * PAGE_TOKENS < positions {
            let Some(page) = self.prefixes.pages.take(u64::MAX) else { return false };
            pages.push(page);
        }
        true
    }

    /// Gives each request pages for the tokens that it has. Where there are none, the youngest go back to the queue.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(running) = self.running.get(index) {
            if self.grow(index, running.job.tokens.len()) {
                index += 1;
            } else {
                self.totals.preemptions += 1;
                self.requeue(self.running.len() - 1);
            }
        }
    }

    /// Starts waiting requests, in order, while there are slots, and pages for all the tokens that they have.
    fn admit(&mut self) {
        let mut place = 0;
        while place < self.queue.len().min(self.shape.slots)
            && self.running.first().is_none_or(|running| running.job.id != PROBE)
            && let Some(slot) = (0..self.shape.slots as u32)
                .find(|&slot| self.running.iter().all(|running| running.slot != slot))
        {
            let found = self.prefixes.find(&self.queue[place]);
            if self.will_be_cached(place, found.pages.len()) {
                place += 1;
                continue;
            }
            let tokens = self.queue[place].tokens.len();
            let held = found.pages.iter().filter(|page| self.prefixes.pages.is_held(page.place)).count();
            // A page is left for each running request, so that this one is not preempted at once.
            if tokens.div_ceil(PAGE_TOKENS) - held + self.running.len() > self.prefixes.pages.unheld() {
                return;
            }
            let job = self.queue.remove(place).expect("it is in the queue");
            self.totals.cached_tokens +=
                (job.cached.is_none() as usize * found.pages.len() * PAGE_TOKENS) as u64;
            let index = self.running.partition_point(|running| running.job.id < job.id);
            self.running.insert(index, self.prefixes.start(job, slot, found));
            self.grow(index, tokens);
        }
    }

    /// Whether a running request is about to read more of a waiting one's prompt than the `found` pages.
    /// It is then asked to leave a snapshot where the two part.
    fn will_be_cached(&mut self, place: usize, found: usize) -> bool {
        let (job, recurrent) = (&self.queue[place], self.shape.recurrent);
        let most = job.prefilled.saturating_sub(1) / PAGE_TOKENS;
        self.prefixes.can_share()
            && self.running.iter_mut().any(|running| {
                let keys = &running.job.keys[..most.min(running.job.prefilled / PAGE_TOKENS)];
                let common = keys.iter().zip(&job.keys).take_while(|(a, b)| a == b).count();
                let position = common * PAGE_TOKENS;
                // A snapshot is taken by the step after the one that ends at it.
                let coming = common > found && running.done < position + usize::from(recurrent);
                let marked = running.marks.iter().any(|mark| mark.position == position);
                if coming && recurrent && !marked && running.sent < position {
                    running.marks.push(Mark { position, rank: 1 });
                    return true;
                }
                coming && (marked || !recurrent)
            })
    }

    fn consult_guides(&mut self) {
        for index in (0..self.running.len()).rev() {
            let job = &mut self.running[index].job;
            if let Err(error) = job.consult(self.shape.vocab) {
                let id = job.id;
                self.fail(id, error);
            }
        }
    }
}
