//! The words that the coordinator, the links and the kernels share: a step, how to sample, and a verdict.

mod fault;

use std::time::Duration;

pub use fault::Fault;
use serde::{Deserialize, Serialize};

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;
/// A prompt is cut into steps only at multiples of this, so that DeltaNet's chunks do not move with the cuts.
pub const PREFILL_ALIGNMENT: usize = 16;
/// The most rows in a [`Phase::Decode`] step, and the most sequences or draws in any step.
pub const DECODE_ROWS: usize = 16;
/// The most alternatives that may be reported for one token.
pub const MAX_TOP_LOGPROBS: usize = 20;
/// Stands for the token last sampled in the same slot, which the host may not have seen yet.
pub const LAST_SAMPLED: u32 = u32::MAX;

/// What a step's rows are. It alone picks the kernels, so a row's bits never depend on its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    /// Prompt tokens.
    Prefill,
    /// Generated tokens, new or replayed.
    Decode,
}

/// The sizes that a stage allocates for, and that no step exceeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Rows in a prefill step.
    pub rows: usize,
    /// Pages in the KV pool. One sequence may take them all.
    pub pages: usize,
    /// Sequences that hold pages at one time.
    pub slots: usize,
    /// Recurrent states that are only kept. They are numbered after the slots.
    pub snapshots: usize,
}

/// How the KV cache stores a head's key or value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KvType {
    #[default]
    F16,
    /// An `f32` scale, which is the largest magnitude over 127, and each value over it, rounded to the nearest `i8`.
    Q8,
}

/// How much a worker checks its own work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verify {
    Off,
    /// Checksums at every read, a self-test, and sampled audits.
    #[default]
    Standard,
    /// And every operation of every step is computed again.
    Full,
}

/// One pass through the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub phase: Phase,
    pub sequences: Vec<Sequence>,
    /// Made in order, before any row runs.
    pub copies: Vec<StateCopy>,
    /// How many tokens the model's prediction head is to guess after each sequence that draws.
    pub drafts: u8,
}

/// Copies all recurrent state from one slot or snapshot to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateCopy {
    pub from: u32,
    pub to: u32,
}

impl Step {
    pub fn new(phase: Phase, sequences: Vec<Sequence>) -> Self {
        Self { phase, sequences, copies: Vec::new(), drafts: 0 }
    }

    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }
}

/// One sequence's consecutive rows in a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    /// Names the sequence's page table and last sampled token on each stage.
    pub slot: u32,
    /// The position of the first of `tokens`. It may go back: KV from there on is written anew. Recurrent state
    /// cannot, so with it this is zero or where the slot's state stands.
    pub start: u32,
    pub tokens: Vec<u32>,
    /// The last of the pages that hold all positions up to the end of `tokens`. The slot keeps its earlier ones.
    pub new_pages: Vec<u32>,
    /// In decode, the rows at the end that may be wrong, which are never all. Recurrent state stays before them.
    pub guesses: u32,
    /// One for each of the last rows, in order: how to draw the token that follows it.
    pub draws: Vec<Draw>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draw {
    pub sampling: Sampling,
    pub steering: Steering,
}

impl From<Sampling> for Draw {
    fn from(sampling: Sampling) -> Self {
        Self { sampling, steering: Steering::default() }
    }
}

/// Changes to one draw's logits, before temperature and filters. Reported log probabilities ignore them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Steering {
    /// Finite amounts that are added to tokens' logits. A token may repeat.
    pub biases: Vec<(u32, f32)>,
    pub allowed: Allowed,
}

/// The tokens that may be drawn, of which there is at least one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Allowed {
    #[default]
    All,
    Only(u32),
    /// Token `t` is bit `t % 32` of word `t / 32`. Missing words are zero.
    Mask(Vec<u32>),
}

impl Allowed {
    pub fn contains(&self, token: u32) -> bool {
        self.word(token as usize / 32) >> (token % 32) & 1 == 1
    }

    /// One word of the mask that it amounts to.
    fn word(&self, index: usize) -> u32 {
        match self {
            Self::All => u32::MAX,
            Self::Only(token) => u32::from(*token as usize / 32 == index) << (token % 32),
            Self::Mask(words) => words.get(index).copied().unwrap_or(0),
        }
    }
}

impl Steering {
    pub fn is_none(&self) -> bool {
        self.biases.is_empty() && self.allowed == Allowed::All
    }

    pub fn fits(&self, vocab: usize) -> bool {
        let biases = self.biases.iter().all(|&(token, bias)| (token as usize) < vocab && bias.abs() <= 1e9);
        let first = |index| {
            Some(self.allowed.word(index))
                .filter(|&word| word != 0)
                .map(|word| 32 * index + word.trailing_zeros() as usize)
        };
        biases && (0..vocab.div_ceil(32)).find_map(first).is_some_and(|token| token < vocab)
    }

    /// Writes what is added to each logit, which for a token that is not allowed is minus infinity.
    pub fn offsets(&self, offsets: &mut [f32]) {
        for (index, offsets) in offsets.chunks_mut(32).enumerate() {
            let word = self.allowed.word(index);
            for (bit, offset) in offsets.iter_mut().enumerate() {
                *offset = if word >> bit & 1 == 1 { 0.0 } else { f32::NEG_INFINITY };
            }
        }
        self.biases.iter().for_each(|&(token, bias)| offsets[token as usize] += bias);
    }
}

/// How to draw a token. Temperature applies first, then `top_k`, `top_p` and `min_p`; ties are kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    /// Report log probabilities, with this many alternatives.
    pub logprobs: Option<u8>,
}

impl Sampling {
    pub const GREEDY: Self =
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0, logprobs: None };
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// What the model's prediction head made of a step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drafts {
    /// For each sequence, guesses at what follows the first of its draws that was not guessed.
    pub tokens: Vec<Vec<u32>>,
    pub time: Duration,
}

/// The model's own log probabilities, before temperature and filters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first; of equals, the lower token id first.
    pub top: Vec<(u32, f32)>,
    /// The wrapping sum of the bits of every logit, by which two runs can be compared.
    pub logits_sum: u32,
}
