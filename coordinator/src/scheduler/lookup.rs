//! Guesses that an answer goes on as it did the last time that its latest tokens came up in the context.
//!
//! Every token of the answer scores the guess that was, or would have been, made for it. So the chances are
//! learned without spending a row.

use super::guessing::Guess;

/// Lengths of the runs of tokens that are indexed.
const GRAMS: [usize; 3] = [2, 4, 8];
const LONGEST_MATCH: usize = 32;
/// That a guess is right, after a match of 2, 4, 8, 16 and 32 tokens or more, until the answer shows otherwise.
const FIRST_CHANCES: [f64; 5] = [0.15, 0.35, 0.6, 0.8, 0.9];
const LEARNING_RATE: f64 = 0.1;

pub(super) struct Lookup {
    /// By a run's hash, the position that last followed it.
    table: Vec<u32>,
    /// The tokens that have been read.
    seen: usize,
    /// The position whose token is the next guess, and how many tokens before it match the last ones.
    source: Option<(usize, usize)>,
    chances: [f64; FIRST_CHANCES.len()],
}

impl Default for Lookup {
    fn default() -> Self {
        Self { table: Vec::new(), seen: 0, source: None, chances: FIRST_CHANCES }
    }
}

fn class(matched: usize) -> usize {
    matched.min(LONGEST_MATCH).ilog2() as usize - 1
}

impl Lookup {
    /// Reads the tokens that are new.
    pub fn follow(&mut self, tokens: &[u32]) {
        if self.table.is_empty() {
            self.table = vec![0; (8 * tokens.len()).next_power_of_two().max(1 << 15)];
            for end in 0..tokens.len() {
                self.index(&tokens[..end]);
            }
            self.seen = tokens.len() - 1;
        }
        for end in self.seen + 1..=tokens.len() {
            self.read(&tokens[..end]);
        }
        self.seen = tokens.len();
    }

    /// Enters the runs that end `tokens`, and returns the positions that they replace.
    fn index(&mut self, tokens: &[u32]) -> [usize; GRAMS.len()] {
        GRAMS.map(|length| {
            let Some(start) = tokens.len().checked_sub(length) else { return 0 };
            let cell = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&tokens[start..])) as usize;
            let mask = self.table.len() - 1;
            std::mem::replace(&mut self.table[cell & mask], tokens.len() as u32) as usize
        })
    }

    fn read(&mut self, tokens: &[u32]) {
        if let Some((position, matched)) = self.source {
            let (right, chance) =
                (tokens.last() == Some(&tokens[position]), &mut self.chances[class(matched)]);
            *chance += LEARNING_RATE * (f64::from(right) - *chance);
        }
        let matched = |position: usize| {
            let pairs = tokens[..position].iter().rev().zip(tokens.iter().rev());
            (position, pairs.take(LONGEST_MATCH).take_while(|(old, new)| old == new).count())
        };
        // Of equal matches the last wins, which is the passage that is being copied.
        let candidates = self.index(tokens).into_iter().chain(self.source.map(|(position, _)| position + 1));
        self.source = (candidates.filter(|&position| position < tokens.len()).map(matched))
            .filter(|&(_, matched)| matched >= GRAMS[0])
            .max_by_key(|&(_, matched)| matched);
    }

    /// What may follow `tokens`, without end.
    pub fn draft<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = Guess> + 'a {
        self.source.into_iter().flat_map(move |(position, matched)| {
            tokens[position..].iter().cycle().zip(matched..).scan(1.0, |chance, (&token, matched)| {
                *chance *= self.chances[class(matched)];
                Some(Guess { token, chance: *chance })
            })
        })
    }
}
