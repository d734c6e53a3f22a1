//! Which guesses are worth a row, and how long a draft is worth asking the model's head for.

use tandem_model::DrafterSpec;
use tandem_step::DECODE_ROWS;

use super::forming::Share;
use super::{Running, Scheduler};

/// A guess must earn this many times what it costs.
const MARGIN: f64 = 1.2;
/// A guess that is less likely does not make up for the wait before its step, which cannot be queued ahead.
const LEAST_CHANCE: f64 = 0.25;
/// While the lookup's fourth guess is this likely, the head has nothing to add.
const COPYING: f64 = 0.7;

/// One token of a draft.
#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    pub token: u32,
    /// That it is right, and all before it.
    pub chance: f64,
}

/// What a step is expected to yield, and to take.
struct Rate {
    tokens: f64,
    seconds: f64,
}

impl Rate {
    /// Adds `count` guesses, each with `chance` of being right, if that raises the tokens a second.
    fn raise(&mut self, count: f64, chance: f64, seconds: f64) -> bool {
        let pays = chance >= LEAST_CHANCE && count * chance * self.seconds >= MARGIN * seconds * self.tokens;
        if pays {
            (self.tokens, self.seconds) = (self.tokens + count * chance, self.seconds + seconds);
        }
        pays
    }
}

impl Running {
    pub(super) fn can_be_drafted(&self) -> bool {
        self.is_predictable() && (self.slot as usize) < DrafterSpec::SLOTS
    }
}

impl Scheduler {
    fn rate(&self, streams: usize, rows: usize) -> Rate {
        Rate { tokens: streams as f64, seconds: self.decode_cost.of(rows) }
    }

    /// Recurrent state stays before the guesses, so a right one takes a row of the next step too.
    fn rows_for(&self, chance: f64) -> f64 {
        if self.shape.recurrent { 1.0 + chance } else { 1.0 }
    }

    fn add_row(&self, rate: &mut Rate, guess: Guess) -> bool {
        rate.raise(1.0, guess.chance, self.rows_for(guess.chance) * self.decode_cost.row())
    }

    /// Whether guesses are likely to pay once the awaited token has come.
    pub(super) fn will_guess(&self, Running { job, awaits_draft, .. }: &Running) -> bool {
        let streams = self.running.len();
        let after_awaited = job.lookup.draft(&job.tokens).nth(1).filter(|_| streams < DECODE_ROWS);
        *awaits_draft
            || after_awaited.is_some_and(|guess| self.add_row(&mut self.rate(streams, streams), guess))
    }

    /// Gives spare rows to the likeliest guesses, for as long as they pay.
    pub(super) fn add_guesses(&mut self, shares: &mut [Share], rows: usize) {
        let mut guesses = Vec::new();
        for (turn, share) in shares.iter().enumerate() {
            let running @ Running { job, .. } = &self.running[share.index];
            let end = running.sent + share.rows;
            if end == job.tokens.len() && running.is_predictable() {
                let room = self.row_limit(running).saturating_sub(end).min(DECODE_ROWS - rows);
                let found = Vec::from_iter(job.lookup.draft(&job.tokens).take(room));
                let drafted = Vec::from_iter(self.head.draft(&job.proposal, &job.tokens).take(room));
                let promise = |draft: &[Guess]| draft.iter().map(|guess| guess.chance).sum::<f64>();
                let best = if promise(&found) > promise(&drafted) { found } else { drafted };
                guesses.extend(best.into_iter().map(|guess| (turn, guess)));
            }
        }
        // The sort is stable and a draft's chances never rise, so each draft stays in order.
        guesses.sort_by(|(_, a), (_, b)| b.chance.total_cmp(&a.chance));
        let mut rate = self.rate(shares.len(), rows);
        for (turn, guess) in guesses.into_iter().take(DECODE_ROWS - rows) {
            let share = &mut shares[turn];
            let end = self.running[share.index].sent + share.rows + share.guesses.len();
            if !self.add_row(&mut rate, guess) || !self.grow(share.index, end + 1) {
                break;
            }
            share.guesses.push(guess.token);
        }
    }

    /// How many tokens the head is to draft after a step, for the next one to verify.
    pub(super) fn wanted_drafts(&self, shares: &[Share]) -> u8 {
        let needs = |share: &Share| {
            let running @ Running { job, .. } = &self.running[share.index];
            let copies = job.lookup.draft(&job.tokens).nth(3).is_some_and(|guess| guess.chance >= COPYING);
            running.can_be_drafted() && !copies && job.limit > job.tokens.len() + 1
        };
        if !self.shape.drafts || !shares.iter().any(needs) {
            return 0;
        }
        let streams = self.running.len().div_ceil(self.shape.stages).max(shares.len());
        let (mut rate, count, mut rows) = (self.rate(streams, streams), streams as f64, streams as f64);
        let pays = |&chance: &f64| {
            let more = count * self.rows_for(chance);
            rows += more;
            rows <= DECODE_ROWS as f64
                && rate.raise(count, chance, more * self.decode_cost.row() + self.head.seconds)
        };
        self.head.chances().take_while(pays).count() as u8
    }
}
