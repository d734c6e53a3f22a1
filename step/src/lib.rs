//! The words that the coordinator, the links and the kernels share: a step, how to sample, and a verdict.

use serde::{Deserialize, Serialize};

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;
/// A prompt is cut into steps only at multiples of this, so that DeltaNet's chunks do not move with the cuts.
pub const PREFILL_ALIGNMENT: usize = 16;
/// The most rows in a [`Phase::Decode`] step, and the most sequences in any step.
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
}

/// One pass through the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub phase: Phase,
    pub sequences: Vec<Sequence>,
}

impl Step {
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.tokens.len()).sum()
    }
}

/// One sequence's consecutive rows in a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    /// Names the sequence's page table and last sampled token on each stage.
    pub slot: u32,
    /// The position of the first of `tokens`.
    pub start: u32,
    pub tokens: Vec<u32>,
    /// Pages that follow those which hold the positions before `start`.
    pub new_pages: Vec<u32>,
    /// Present if a token is to be drawn after the last row.
    pub sampling: Option<Sampling>,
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

/// The model's own log probabilities, before temperature and filters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub chosen: f32,
    /// Likeliest first; of equals, the lower token id first.
    pub top: Vec<(u32, f32)>,
    /// The wrapping sum of the bits of every logit, by which two runs can be compared.
    pub logits_sum: u32,
}

/// Why a step's result must not be used. A step with no fault has a clean verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("the weights {0} do not match their checksum")]
    Weights(String),
    #[error("the KV cache {0} does not match its checksums")]
    Cache(String),
    #[error("the recurrent state {0} does not match its checksums")]
    State(String),
    #[error("the model computed a value that is not finite")]
    NotFinite,
}
