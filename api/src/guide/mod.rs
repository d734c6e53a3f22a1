//! Steers an answer's tokens: penalties, biases, the reasoning budget and a grammar.

mod grammar;
mod lark;

use std::collections::BTreeMap;

pub use grammar::{Compiler, Grammar};
use tandem_coordinator::Guide as _;
use tandem_step::{Allowed, Steering};

use crate::thought::{Part, Stage, Thought};
use crate::{SamplingOptions, Text};

/// A bias that no other can make up for.
const NEVER: f32 = -1e6;

#[derive(Clone)]
pub struct Guide {
    text: Text,
    options: SamplingOptions,
    /// How often each token is in the answer.
    counts: BTreeMap<u32, u32>,
    thought: Option<Thought>,
    budget: Option<usize>,
    /// It holds from where reasoning ends.
    grammar: Option<Grammar>,
    /// The answer's tokens that all this has seen.
    seen: usize,
}

impl Guide {
    /// `None` if there is nothing to steer, since a guide keeps the device from running ahead.
    pub fn new(
        text: &Text,
        options: SamplingOptions,
        thought: Option<Thought>,
        budget: Option<usize>,
        grammar: Option<Grammar>,
    ) -> Option<Self> {
        let guide =
            Self { text: text.clone(), options, counts: BTreeMap::new(), thought, budget, grammar, seen: 0 };
        (!guide.is_spent()).then_some(guide)
    }

    fn stage(&self) -> Stage {
        self.thought.map_or(Stage::After, |thought| thought.stage)
    }

    fn penalizes(&self) -> bool {
        self.options.frequency_penalty != 0.0 || self.options.presence_penalty != 0.0
    }

    fn see(&mut self, token: u32) -> Result<(), String> {
        self.seen += 1;
        if self.penalizes() {
            *self.counts.entry(token).or_default() += 1;
        }
        let part = self.thought.as_mut().map(|thought| thought.push(token, self.text.token_bytes(token)));
        match (&mut self.grammar, part) {
            (Some(grammar), None | Some(Part::Answer)) => grammar.push(token),
            _ => Ok(()),
        }
    }
}

impl tandem_coordinator::Guide for Guide {
    fn steer(&mut self, answer: &[u32]) -> Result<Steering, String> {
        answer[self.seen..].iter().try_for_each(|&token| self.see(token))?;
        let SamplingOptions { frequency_penalty, presence_penalty, ref logit_bias, .. } = self.options;
        let penalty = |(&token, &count)| (token, -presence_penalty - frequency_penalty * count as f32);
        let mut biases = Vec::from_iter(logit_bias.iter().copied().chain(self.counts.iter().map(penalty)));
        let allowed = match (self.thought, &mut self.grammar) {
            (Some(Thought { stage: Stage::Within(tokens), close, .. }), grammar) => {
                if grammar.is_some() {
                    biases.extend(self.text.stop_tokens().iter().map(|&token| (token, NEVER)));
                }
                if self.budget.is_some_and(|budget| tokens >= budget) {
                    Allowed::Only(close)
                } else {
                    Allowed::All
                }
            }
            (thought, Some(grammar)) => {
                let mut mask = grammar.mask()?;
                if let Some(Thought { stage: Stage::Before, open, .. }) = thought {
                    mask.allow_token(open);
                }
                Allowed::Mask(mask.as_slice()[..self.text.embeddings().div_ceil(32)].into())
            }
            (_, None) => Allowed::All,
        };
        Ok(Steering { biases, allowed })
    }

    fn is_spent(&self) -> bool {
        let biased = self.penalizes() || self.options.logit_bias.iter().any(|&(_, bias)| bias != 0.0);
        !biased && self.grammar.is_none() && (self.budget.is_none() || self.stage() == Stage::After)
    }
}
