//! Turns requests into steps, and steps' results into tokens. It owns the KV pages.
//!
//! Steps pass through every stage in order, so a page that is freed while steps are in flight can be handed
//! out again at once: whatever still writes to it runs first.

use std::collections::VecDeque;

use tandem_step::{
    DECODE_ROWS, LAST_SAMPLED, Limits, MAX_TOP_LOGPROBS, PAGE_TOKENS, PREFILL_ALIGNMENT, Phase, Sampled,
    Sampling, Sequence, Step,
};

use crate::{Event, Finish, Load, Request, RequestError};

/// Requests that run at one time.
pub const SLOTS: usize = DECODE_ROWS;
/// Requests that may wait for a slot or for pages.
const MAX_QUEUED: usize = 1024;

pub(crate) type RequestId = u64;

struct Job {
    id: RequestId,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt: usize,
    /// The length of `tokens` at which the answer is cut off.
    limit: usize,
    sampling: Sampling,
    stop_tokens: Vec<u32>,
}

struct Running {
    job: Job,
    slot: u32,
    pages: Vec<u32>,
    /// Positions that have gone into a step.
    sent: usize,
}

/// A step in flight. A request that has left since is `None`, and its token is dropped.
struct Flight {
    phase: Phase,
    /// Each sequence's request, and whether it draws.
    sequences: Vec<(Option<RequestId>, bool)>,
}

pub(crate) struct Scheduler {
    limits: Limits,
    context: usize,
    vocab: usize,
    stages: usize,
    /// Oldest first, as is the queue.
    running: Vec<Running>,
    queue: VecDeque<Job>,
    free_pages: Vec<u32>,
    flights: VecDeque<Flight>,
    last_phase: Phase,
    next_id: RequestId,
}

impl Scheduler {
    pub fn new(limits: Limits, context: usize, vocab: usize, stages: usize) -> Self {
        Self {
            limits,
            context,
            vocab,
            stages,
            running: Vec::new(),
            queue: VecDeque::new(),
            free_pages: (0..limits.pages as u32).rev().collect(),
            flights: VecDeque::new(),
            last_phase: Phase::Decode,
            next_id: 0,
        }
    }

    pub fn submit(&mut self, request: Request) -> Result<RequestId, RequestError> {
        self.check(&request)?;
        let Request { prompt: tokens, max_tokens, sampling, stop_tokens, .. } = request;
        let prompt = tokens.len();
        let limit = prompt.saturating_add(max_tokens.unwrap_or(usize::MAX)).min(self.context);
        self.next_id += 1;
        self.queue.push_back(Job { id: self.next_id, tokens, prompt, limit, sampling, stop_tokens });
        Ok(self.next_id)
    }

    fn check(&self, request: &Request) -> Result<(), RequestError> {
        let invalid = |problem: String| Err(RequestError::Invalid(problem));
        let Sampling { temperature, top_p, min_p, logprobs, .. } = request.sampling;
        if request.prompt.len() >= self.context {
            Err(RequestError::TooLong { prompt: request.prompt.len(), context: self.context })
        } else if request.prompt.is_empty() {
            invalid("the prompt is empty".into())
        } else if let Some(token) = request.prompt.iter().find(|&&token| token as usize >= self.vocab) {
            invalid(format!("token {token} is outside the model's vocabulary of {}", self.vocab))
        } else if request.max_tokens == Some(0) {
            invalid("the answer must be allowed at least one token".into())
        } else if !(0.0..f32::INFINITY).contains(&temperature)
            || ![top_p, min_p].iter().all(|p| (0.0..=1.0).contains(p))
        {
            invalid("temperature must be zero or more, and top_p and min_p from 0 to 1".into())
        } else if logprobs.is_some_and(|count| usize::from(count) > MAX_TOP_LOGPROBS) {
            invalid(format!("at most {MAX_TOP_LOGPROBS} top log probabilities can be reported"))
        } else if self.queue.len() >= MAX_QUEUED {
            Err(RequestError::Busy(self.queue.len()))
        } else {
            Ok(())
        }
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.queue.retain(|job| job.id != id);
        if let Some(index) = self.running.iter().position(|running| running.job.id == id) {
            self.evict(index);
        }
    }

    fn evict(&mut self, index: usize) -> Job {
        let Running { job, pages, .. } = self.running.remove(index);
        self.free_pages.extend(pages.into_iter().rev());
        for (id, _) in self.flights.iter_mut().flat_map(|flight| &mut flight.sequences) {
            id.take_if(|id| *id == job.id);
        }
        job
    }

    pub fn load(&self) -> Load {
        let pages = self.limits.pages;
        Load {
            running: self.running.len(),
            queued: self.queue.len(),
            pages_used: pages - self.free_pages.len(),
            pages,
        }
    }

    /// The next step to send, if there is work and room in the pipeline. Prefill and decode take turns.
    pub fn next_step(&mut self) -> Option<Step> {
        // One step for each stage, and one waiting at the door.
        if self.flights.len() > self.stages {
            return None;
        }
        self.admit();
        let phases = if self.last_phase == Phase::Decode {
            [Phase::Prefill, Phase::Decode]
        } else {
            [Phase::Decode, Phase::Prefill]
        };
        phases.into_iter().find_map(|phase| self.form(phase))
    }

    /// Starts waiting requests, in order, while there are slots, and pages for all the tokens that they have.
    fn admit(&mut self) {
        while let Some(slot) = (0..self.limits.slots as u32)
            .find(|&slot| self.running.iter().all(|running| running.slot != slot))
        {
            // A page is left for each running request, so that this one is not evicted at once.
            let room = self.free_pages.len().saturating_sub(self.running.len()) * PAGE_TOKENS;
            let Some(job) = self.queue.pop_front_if(|job| job.tokens.len() <= room) else { return };
            let pages = self
                .free_pages
                .drain(self.free_pages.len() - job.tokens.len().div_ceil(PAGE_TOKENS)..)
                .rev()
                .collect();
            self.running.push(Running { job, slot, pages, sent: 0 });
        }
    }

    fn form(&mut self, phase: Phase) -> Option<Step> {
        // More decode steps than stages would only split the batch.
        let decoding = self.flights.iter().filter(|flight| flight.phase == Phase::Decode).count();
        if phase == Phase::Decode && self.stages > 1 && decoding >= self.stages {
            return None;
        }
        let mut room = if phase == Phase::Prefill { self.limits.rows } else { DECODE_ROWS };
        let (mut step, mut flight) = (Step::new(phase, Vec::new()), Flight { phase, sequences: Vec::new() });
        for index in 0..self.running.len() {
            let Some(running) = self.running.get(index) else { break };
            let tokens = running.next_tokens(phase, room, self.stages == 1);
            if !tokens.is_empty() && self.reserve(index, running.sent + tokens.len()) {
                room -= tokens.len();
                let sequence = self.running[index].send(tokens);
                flight.sequences.push((Some(self.running[index].job.id), !sequence.draws.is_empty()));
                step.sequences.push(sequence);
            }
        }
        (!step.sequences.is_empty()).then(|| {
            self.flights.push_back(flight);
            self.last_phase = phase;
            step
        })
    }

    /// Gives a request pages for `positions`. If there are none, the youngest requests go back to the queue
    /// to be replayed later. Returns false if this request was one of them.
    fn reserve(&mut self, index: usize, positions: usize) -> bool {
        while index < self.running.len() && self.running[index].pages.len() * PAGE_TOKENS < positions {
            match self.free_pages.pop() {
                Some(page) => self.running[index].pages.push(page),
                None => {
                    let job = self.evict(self.running.len() - 1);
                    self.queue.push_front(job);
                }
            }
        }
        index < self.running.len()
    }

    /// Takes what the oldest step in flight drew. `None` if that does not match the step.
    pub fn complete(&mut self, sampled: Vec<Sampled>) -> Option<Vec<(RequestId, Event)>> {
        let drawn: Vec<_> =
            self.flights.pop_front()?.sequences.into_iter().filter(|sequence| sequence.1).collect();
        if drawn.len() != sampled.len() || sampled.iter().any(|sampled| sampled.token as usize >= self.vocab)
        {
            return None;
        }
        let mut events = Vec::new();
        for ((id, _), sampled) in drawn.into_iter().zip(sampled) {
            let Some(index) = self.running.iter().position(|running| Some(running.job.id) == id) else {
                continue;
            };
            let job = &mut self.running[index].job;
            job.tokens.push(sampled.token);
            let stopped = job.stop_tokens.contains(&sampled.token).then_some(Finish::Stop);
            let finish = stopped.or((job.tokens.len() >= job.limit).then_some(Finish::Length));
            events.push((job.id, Event { sampled, finish, cached_tokens: 0 }));
            if finish.is_some() {
                self.evict(index);
            }
        }
        Some(events)
    }

    /// Ends the requests in the oldest step in flight, and returns them.
    pub fn abandon(&mut self) -> Vec<RequestId> {
        let sequences = self.flights.pop_front().into_iter().flat_map(|flight| flight.sequences);
        let ids: Vec<_> = sequences.filter_map(|sequence| sequence.0).collect();
        ids.iter().for_each(|&id| self.cancel(id));
        ids
    }
}

impl Running {
    /// Up to `room` tokens that can go into a step of `phase`. With `ahead`, the stage that draws also embeds,
    /// so the token that is still awaited can be named.
    fn next_tokens(&self, phase: Phase, room: usize, ahead: bool) -> Vec<u32> {
        let Job { tokens, prompt, limit, .. } = &self.job;
        let known = match phase {
            Phase::Prefill => tokens.get(self.sent..*prompt).unwrap_or_default(),
            Phase::Decode if self.sent < *prompt => &[],
            Phase::Decode if self.sent < tokens.len() => &tokens[self.sent..],
            Phase::Decode if ahead && self.sent + 1 < *limit => &[LAST_SAMPLED],
            Phase::Decode => &[],
        };
        let cut = if phase == Phase::Prefill { room - room % PREFILL_ALIGNMENT } else { room };
        known[..if known.len() <= room { known.len() } else { cut }].to_vec()
    }

    fn send(&mut self, tokens: Vec<u32>) -> Sequence {
        let start = self.sent;
        self.sent += tokens.len();
        let draws = self.sent >= self.job.tokens.len();
        let new_pages = self.pages[start.div_ceil(PAGE_TOKENS)..self.sent.div_ceil(PAGE_TOKENS)].to_vec();
        Sequence {
            slot: self.slot,
            start: start as u32,
            tokens,
            new_pages,
            guesses: 0,
            draws: Vec::from_iter(draws.then(|| self.job.sampling.into())),
        }
    }
}

#[cfg(test)]
mod tests;
