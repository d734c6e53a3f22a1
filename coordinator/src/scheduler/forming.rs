//! What goes into the next step.

use std::time::Duration;

use tandem_step::{DECODE_ROWS, LAST_SAMPLED, PAGE_TOKENS, PREFILL_ALIGNMENT, Phase, Sequence, Step};

use super::{Flight, Part, Running, Scheduler};

/// Seconds between a stream's tokens while other requests' prompts are read.
const DEADLINE: f64 = 0.1;
/// The part of the deadline that is planned, as steps vary.
const DEADLINE_SHARE: f64 = 0.9;
/// No chunk is cut to less than a full one over this. Fewer rows leave a large card idle, and take no less time.
const MOST_SHRINKING: usize = 16;

/// One request's share of a step.
pub(super) struct Share {
    pub index: usize,
    /// Not counting guesses.
    pub rows: usize,
    pub guesses: Vec<u32>,
}

impl Scheduler {
    /// The next step to send, if there is work and room in the pipeline. Prefill and decode take turns.
    pub fn next_step(&mut self, now: Duration) -> Option<Step> {
        // One step for each stage, and one waiting at the door.
        if self.flights.len() > self.shape.stages {
            return None;
        }
        self.make_room();
        self.admit();
        self.consult_guides();
        let phases = match self.last_phase {
            Phase::Decode => [Phase::Prefill, Phase::Decode],
            Phase::Prefill => [Phase::Decode, Phase::Prefill],
        };
        phases.into_iter().find_map(|phase| {
            let shares = if phase == Phase::Prefill { self.prefill_shares() } else { self.decode_shares() };
            (!shares.is_empty()).then(|| self.launch(phase, shares, now))
        })
    }

    /// The requests that `wanted` picks, those that have waited longest first. One that is to have its steps
    /// to itself is either alone or left out.
    fn in_turn(&self, wanted: impl Fn(&Running) -> bool) -> Vec<usize> {
        let mut order: Vec<_> =
            (0..self.running.len()).filter(|&index| wanted(&self.running[index])).collect();
        order.sort_by_key(|&index| self.running[index].last_step);
        match order.first() {
            Some(&first) if self.running[first].is_alone() => order.truncate(1),
            _ => order.retain(|&index| !self.running[index].is_alone()),
        }
        order
    }

    fn prefill_shares(&mut self) -> Vec<Share> {
        let mut order = self.in_turn(|running| running.sent < running.job.prefilled);
        // By turns, so that a short prompt does not wait for a long one, nor a long one for ever.
        let shortest_first = self.prefill_steps % 2 == 1;
        order.sort_by_key(|&index| {
            let Running { job, sent, .. } = &self.running[index];
            (if shortest_first { job.prefilled - sent } else { 0 }, index)
        });
        let (mut rows, mut seconds, mut shares) = (self.shape.rows, self.chunk_seconds(), Vec::new());
        for index in order.into_iter().take(DECODE_ROWS) {
            let running = &self.running[index];
            let cost = self.prefill_cost.row(running.sent);
            let least = if shares.is_empty() { PREFILL_ALIGNMENT.max(rows / MOST_SHRINKING) } else { 0 };
            let chunk = running.chunk(rows.min(((seconds / cost) as usize).max(least)));
            if chunk > 0 {
                (rows, seconds) = (rows - chunk, seconds - cost * chunk as f64);
                shares.push(Share { index, rows: chunk, guesses: Vec::new() });
            }
        }
        shares
    }

    /// How long a chunk may hold a stage. Between two tokens of a stream, each stage runs one chunk for every
    /// stage. Where decoding alone nearly misses the deadline, prompts still get half of the time.
    fn chunk_seconds(&self) -> f64 {
        let decodes = |running: &&Running| running.sent >= running.job.prefilled && self.has_rows(running);
        match self.running.iter().filter(decodes).count() {
            0 => f64::INFINITY,
            streams => {
                let decode = self.decode_cost.of(streams.min(DECODE_ROWS));
                (DEADLINE * DEADLINE_SHARE - decode).max(decode) / self.shape.stages as f64
            }
        }
    }

    /// The position before which all of a request's rows lie. Its last token is never a row.
    pub(super) fn row_limit(&self, running: &Running) -> usize {
        running.job.limit.min(self.shape.context) - 1
    }

    fn has_rows(&self, running: &Running) -> bool {
        running.guessing || running.sent < self.row_limit(running)
    }

    /// The decode rows that a request could send now, but for guesses.
    fn ready_rows(&self, running: &Running) -> usize {
        let Running { job, sent, pages, .. } = running;
        if *sent < job.prefilled || running.guessing || !self.has_rows(running) {
            return 0;
        }
        // The stage that draws also embeds, so the token that is still awaited can be named.
        let ahead = || {
            let placed = *sent < pages.len() * PAGE_TOKENS;
            self.shape.stages == 1 && placed && running.is_predictable() && !self.will_guess(running)
        };
        match job.tokens.len().min(self.row_limit(running)).saturating_sub(*sent) {
            0 => usize::from(ahead()),
            known => known,
        }
    }

    fn decode_shares(&mut self) -> Vec<Share> {
        for index in 0..self.running.len() {
            let running = &self.running[index];
            self.grow(index, self.row_limit(running).min(running.sent + 1));
        }
        let order = self.in_turn(|running| self.ready_rows(running) > 0);
        let ready: Vec<_> = order.iter().map(|&index| self.ready_rows(&self.running[index])).collect();
        let rows = ready.iter().sum::<usize>().min(DECODE_ROWS);
        if rows < DECODE_ROWS && self.would_split_the_batch() {
            return Vec::new();
        }
        let mut shares: Vec<_> =
            order.into_iter().take(rows).map(|index| Share { index, rows: 0, guesses: Vec::new() }).collect();
        let deal =
            (0..).flat_map(|round| Vec::from_iter((0..ready.len()).filter(|&turn| ready[turn] > round)));
        deal.take(rows).for_each(|turn| shares[turn].rows += 1);
        self.add_guesses(&mut shares, rows);
        shares
    }

    /// A step takes nearly as long with few rows as with many, so it is better to wait for those in flight.
    fn would_split_the_batch(&self) -> bool {
        let decoding = self.flights.iter().filter(|flight| flight.phase == Phase::Decode).count();
        let awaited = |running: &Running| {
            running.sent > running.job.prefilled && self.has_rows(running) && self.ready_rows(running) == 0
        };
        decoding >= self.shape.stages && (self.shape.stages > 1 || self.running.iter().any(awaited))
    }

    fn launch(&mut self, phase: Phase, shares: Vec<Share>, now: Duration) -> Step {
        self.steps += 1;
        self.prefill_steps += u64::from(phase == Phase::Prefill);
        self.last_phase = phase;
        let (mut step, mut parts, mut snapshots) = (Step::new(phase, Vec::new()), Vec::new(), Vec::new());
        step.drafts = self.wanted_drafts(&shares);
        for Share { index, rows, guesses } in shares {
            let running = &mut self.running[index];
            if let Some((copy, snapshot)) = self.prefixes.copy(running, self.steps) {
                step.copies.push(copy);
                snapshots.extend(snapshot);
            }
            let sequence = running.send(rows, &guesses, self.steps);
            running.awaits_draft = step.drafts > 0 && running.can_be_drafted();
            let (rows, draws) = (running.sent - rows..running.sent, sequence.draws.len());
            parts.push(Part { request: Some(running.job.id), rows, guesses, draws });
            step.sequences.push(sequence);
        }
        let behind_prefill = self.flights.iter().any(|flight| flight.phase == Phase::Prefill);
        let number = self.steps;
        self.flights.push_back(Flight {
            number,
            phase,
            parts,
            snapshots,
            sent: now,
            behind_prefill,
            void: false,
        });
        step
    }
}

impl Running {
    pub(super) fn is_alone(&self) -> bool {
        self.done < self.job.history.alone_until
    }

    /// Whether rows may go out before their tokens have been seen.
    pub(super) fn is_predictable(&self) -> bool {
        !self.job.is_guided() && !self.is_alone()
    }

    /// The prompt rows to send, of at most `room`. A chunk ends where a snapshot can be taken, if possible.
    fn chunk(&self, room: usize) -> usize {
        let marks = self.marks.iter().map(|mark| mark.position).filter(|&position| position > self.sent);
        let (goal, most) = (marks.fold(self.job.prefilled, usize::min), self.sent + room);
        let unit = if room >= 2 * PAGE_TOKENS { PAGE_TOKENS } else { PREFILL_ALIGNMENT };
        (if goal <= most { goal } else { most - most % unit }) - self.sent
    }

    fn send(&mut self, rows: usize, guesses: &[u32], step: u64) -> Sequence {
        let (start, end) = (self.sent, self.sent + rows + guesses.len());
        (self.sent, self.last_step, self.guessing) = (start + rows, step, !guesses.is_empty());
        let known = self.job.tokens.get(start..self.sent).unwrap_or(&[LAST_SAMPLED]);
        Sequence {
            slot: self.slot,
            start: start as u32,
            tokens: [known, guesses].concat(),
            new_pages: self.pages[self.named..end.div_ceil(PAGE_TOKENS)].to_vec(),
            guesses: guesses.len() as u32,
            draws: (self.job.told.max(start + 1)..=end).map(|position| self.job.draw(position)).collect(),
        }
    }
}
