//! A client that knows what each of its tokens must be. It shares nothing with the scheduler.

use std::time::Duration;

use tandem_step::{Allowed, Draw, PAGE_TOKENS, Phase, Sampling, Steering};

use super::toy::{FIRST_ANSWER_TOKEN, Toy, mix};
use crate::{Event, Finish, Guide, Request, RequestError};

/// Forces every third token, for the first twenty.
struct Metronome(usize);

fn beat(answered: usize) -> Steering {
    let forced = answered < 20 && answered.is_multiple_of(3);
    let allowed = if forced { Allowed::Only(FIRST_ANSWER_TOKEN + answered as u32) } else { Allowed::All };
    Steering { biases: Vec::new(), allowed }
}

impl Guide for Metronome {
    fn steer(&mut self, answer: &[u32]) -> Result<Steering, String> {
        assert_eq!(answer.len(), self.0, "a guide is asked once for each token");
        self.0 += 1;
        Ok(beat(answer.len()))
    }

    fn is_spent(&self) -> bool {
        self.0 >= 20
    }
}

#[derive(Clone, Default)]
pub struct Wish {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    /// The share of tokens that do not follow from the last.
    pub surprise: f32,
    pub seed: u64,
    pub stop: Option<u32>,
    pub boundaries: Vec<usize>,
    pub guided: bool,
    pub scored: bool,
}

impl Wish {
    fn sampling(&self) -> Sampling {
        Sampling { temperature: self.surprise, seed: self.seed, ..Sampling::GREEDY }
    }

    pub fn request(&self) -> Request {
        Request {
            stop_tokens: Vec::from_iter(self.stop),
            guide: self.guided.then(|| Box::new(Metronome(0)) as _),
            score_prompt: self.scored,
            boundaries: self.boundaries.clone(),
            ..Request::new(self.prompt.clone(), Some(self.max_tokens), self.sampling())
        }
    }
}

pub struct Client {
    toy: Toy,
    pub wish: Wish,
    /// Those that have been computed, or are next.
    pub tokens: Vec<u32>,
    computed: usize,
    row: u64,
    page_starts: u64,
    /// Of the request, and of each token.
    pub times: Vec<Duration>,
    pub cached_tokens: usize,
    pub repairs: usize,
    pub end: Option<Result<(), RequestError>>,
    /// It has a token that is wrong.
    pub misled: bool,
}

impl Client {
    pub fn new(toy: Toy, wish: Wish, now: Duration) -> Self {
        let tokens = wish.prompt[..if wish.scored { 1 } else { wish.prompt.len() }].to_vec();
        let (computed, row, page_starts, times) = (0, 0, 0, vec![now]);
        Self {
            toy,
            wish,
            tokens,
            computed,
            row,
            page_starts,
            times,
            cached_tokens: 0,
            repairs: 0,
            end: None,
            misled: false,
        }
    }

    /// Returns whether the token is the right one.
    pub fn receive(&mut self, event: Event, context: usize, now: Duration) -> bool {
        let (wish, position) = (&self.wish, self.tokens.len());
        for (position, &token) in self.tokens.iter().enumerate().skip(self.computed) {
            let phase =
                if position < wish.prompt.len() && !wish.scored { Phase::Prefill } else { Phase::Decode };
            self.row = self.toy.row(self.row, token, phase);
            if position % PAGE_TOKENS == 0 {
                self.page_starts = mix(self.page_starts, self.row);
            }
        }
        self.computed = position;
        let steering = match wish.prompt.get(position) {
            Some(&token) => Steering { biases: Vec::new(), allowed: Allowed::Only(token) },
            None if wish.guided => beat(position - wish.prompt.len()),
            None => Steering::default(),
        };
        let hash = mix(mix(self.page_starts, self.row), if self.toy.recurrent { self.row } else { 0 });
        let expected =
            Toy::draw(hash, self.tokens[position - 1], &Draw { sampling: wish.sampling(), steering });

        let stops = position >= wish.prompt.len() && wish.stop == Some(event.sampled.token);
        let full = position + 1 == context.min(wish.prompt.len() + wish.max_tokens);
        assert_eq!(event.finish, stops.then_some(Finish::Stop).or(full.then_some(Finish::Length)));
        self.end = event.finish.map(|_| Ok(()));
        self.tokens.push(event.sampled.token);
        self.times.push(now);
        self.cached_tokens = event.cached_tokens;
        self.repairs += event.repairs.len();
        event.sampled == expected
    }

    pub fn last_heard(&self) -> Duration {
        self.times[self.times.len() - 1]
    }
}
