//! Guesses from the model's own prediction head, which come back from the last stage with each step's tokens.

use super::guessing::Guess;

/// The most tokens in one draft.
const DEPTH: usize = 5;
/// That a guess is right if all before it are, until drafts show otherwise.
const FIRST_CHANCE: f64 = 0.7;
const LEARNING_RATE: f64 = 0.05;
/// A head that has stopped paying is tried again after some hundred tokens, as the text or the load may
/// have changed.
const FORGETTING_RATE: f64 = 0.001;

/// The head's latest draft for one request.
#[derive(Default)]
pub(super) struct Proposal {
    /// Of its first token.
    pub position: usize,
    pub tokens: Vec<u32>,
}

/// How well the head does, over all requests.
pub(super) struct HeadRecord {
    chances: [f64; DEPTH],
    /// What the last stage takes for each token of a draft.
    pub seconds: f64,
}

impl Default for HeadRecord {
    fn default() -> Self {
        Self { chances: [FIRST_CHANCE; DEPTH], seconds: 0.0 }
    }
}

impl HeadRecord {
    /// For each token of a draft, that it is right and all before it.
    pub fn chances(&self) -> impl Iterator<Item = f64> {
        self.chances.iter().scan(1.0, |all, chance| {
            *all *= chance;
            Some(*all)
        })
    }

    /// What may follow `tokens`.
    pub fn draft(&self, proposal: &Proposal, tokens: &[u32]) -> impl Iterator<Item = Guess> {
        let guesses =
            proposal.tokens.iter().zip(self.chances()).map(|(&token, chance)| Guess { token, chance });
        guesses.filter(|_| proposal.position == tokens.len())
    }

    /// Scores a draft against the tokens that have come since, whether or not it was used.
    pub fn score(&mut self, proposal: Proposal, tokens: &[u32]) {
        self.chances.iter_mut().for_each(|chance| *chance += FORGETTING_RATE * (FIRST_CHANCE - *chance));
        self.seconds *= 1.0 - FORGETTING_RATE;
        let pairs = proposal.tokens.iter().zip(&tokens[proposal.position..]);
        for (chance, (guess, token)) in self.chances.iter_mut().zip(pairs) {
            *chance += LEARNING_RATE * (f64::from(guess == token) - *chance);
            if guess != token {
                return;
            }
        }
    }

    /// The first run of a kernel is slow, and a host has hiccups, so one time moves the estimate only so far.
    /// `step` is what the model itself takes.
    pub fn time(&mut self, seconds: f64, step: f64) {
        self.seconds += 0.25 * (seconds.min(2.0 * self.seconds + 0.1 * step) - self.seconds);
    }
}
