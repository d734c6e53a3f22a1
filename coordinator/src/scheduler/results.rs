//! What comes back with a clean verdict: tokens for clients, and times to learn from.

use std::time::Duration;

use tandem_step::{Drafts, PAGE_TOKENS, Phase, Sampled};

use super::head::Proposal;
use super::{Flight, PROBE, Part, Scheduler};

impl Scheduler {
    /// When the oldest step in flight began, and the seconds that it should take at most.
    pub fn awaited(&self) -> Option<(Duration, f64)> {
        let flight = self.flights.front()?;
        let (rows, depth) = flight.size();
        let seconds = match flight.phase {
            Phase::Prefill => self.prefill_cost.row(depth) * self.shape.stages as f64,
            Phase::Decode => self.decode_cost.of(1),
        };
        Some((flight.sent.max(self.last_return), rows as f64 * seconds))
    }

    /// Takes what the oldest step in flight drew. Returns false if that does not match the step.
    pub fn complete(&mut self, sampled: Vec<Sampled>, drafts: Drafts, now: Duration) -> bool {
        let mut tokens = sampled.iter().map(|sampled| &sampled.token).chain(drafts.tokens.iter().flatten());
        let known = tokens.all(|&token| (token as usize) < self.shape.vocab);
        let draws = |flight: &Flight| flight.parts.iter().map(|part| part.draws).sum::<usize>();
        let Some(mut flight) = self.flights.pop_front_if(|flight| known && draws(flight) == sampled.len())
        else {
            return false;
        };
        self.time(&flight, &drafts, now);
        flight.snapshots.drain(..).for_each(|snapshot| self.prefixes.keep(snapshot));
        let (mut sampled, mut drafts) = (sampled.into_iter(), drafts.tokens.into_iter());
        for part in &flight.parts {
            self.advance(
                &flight,
                part,
                sampled.by_ref().take(part.draws).collect(),
                drafts.next().unwrap_or_default(),
            );
        }
        true
    }

    fn time(&mut self, flight: &Flight, drafts: &Drafts, now: Duration) {
        let began = flight.sent.max(std::mem::replace(&mut self.last_return, now));
        let since = |start: Duration| (now - start).saturating_sub(drafts.time).as_secs_f64();
        let (rows, depth) = flight.size();
        match flight.phase {
            Phase::Prefill => {
                return self.prefill_cost.note(rows, depth, (now - began).as_secs_f64(), &self.shape);
            }
            Phase::Decode if self.shape.stages == 1 => self.decode_cost.note(rows, since(began)),
            Phase::Decode if flight.behind_prefill => (),
            // The whole trip, links and all, is what a right guess saves.
            Phase::Decode => self.decode_cost.note(rows, since(flight.sent)),
        }
        if let Some(length @ 1..) = drafts.tokens.iter().map(Vec::len).max() {
            self.head.time(drafts.time.as_secs_f64() / length as f64, self.decode_cost.of(1));
        }
    }

    /// Releases a sequence's tokens, up to and including the first that was not guessed.
    fn advance(&mut self, flight: &Flight, part: &Part, sampled: Vec<Sampled>, draft: Vec<u32>) {
        let Some(index) = self.running.iter().position(|running| Some(running.job.id) == part.request) else {
            return;
        };
        let (running, totals) = (&mut self.running[index], &mut self.totals);
        let (job, mut accepted, mut finished) = (&mut running.job, 0, false);
        job.history.computed[flight.phase as usize] = flight.number;
        let length = job.tokens.len();
        for sampled in sampled {
            let (guessed, token) = (job.told >= part.rows.end, sampled.token);
            let event = job.tell(sampled, flight.number, self.shape.context);
            finished = event.finish.is_some();
            self.events.push((job.id, Ok(event)));
            if finished || guessed && part.guesses.get(accepted) != Some(&token) {
                break;
            }
            accepted += usize::from(guessed);
        }
        if self.shape.speculate && job.tokens.len() > length && !finished {
            job.lookup.follow(&job.tokens);
            let proposal = Proposal { position: job.tokens.len(), tokens: draft };
            self.head.score(std::mem::replace(&mut job.proposal, proposal), &job.tokens);
        }
        if job.id != PROBE {
            totals.prompt_tokens += job.prompt.min(part.rows.end).saturating_sub(part.rows.start) as u64;
            totals.generated_tokens += (job.tokens.len() - length) as u64;
        }
        running.done = part.rows.end + if self.shape.recurrent { 0 } else { accepted };
        if !running.is_alone() {
            running.job.history.alone_until = 0;
        }
        running.named = running.done.div_ceil(PAGE_TOKENS);
        if !part.guesses.is_empty() {
            (running.sent, running.guessing) = (running.done, false);
            totals.guessing_steps += 1;
            totals.guessed_tokens += part.guesses.len() as u64;
            totals.accepted_tokens += accepted as u64;
        }
        self.prefixes.publish(running, part.rows.start);
        if finished {
            self.evict(index);
        }
    }
}

impl Flight {
    /// Its rows, and their mean depth.
    fn size(&self) -> (usize, usize) {
        let rows = |part: &Part| part.rows.len() + part.guesses.len();
        let total: usize = self.parts.iter().map(rows).sum();
        (total, self.parts.iter().map(|part| rows(part) * part.rows.start).sum::<usize>() / total)
    }
}
