//! What every protocol asks for, and the one place where it is checked.

use serde_json::Value;
use tandem_step::{MAX_TOP_LOGPROBS, Sampling};

use crate::error::ensure;
use crate::{Chat, Error, Text};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASES: usize = 1024;
/// Far above it, the noise of a draw outweighs a bias that is meant to rule a token out.
const MAX_TEMPERATURE: f32 = 100.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub prompt: Prompt,
    pub sampling: SamplingOptions,
    /// The answer ends before the first of these that it would contain. Reasoning may hold them.
    pub stop: Vec<String>,
    /// Reasoning included. The answer also ends when the context is full.
    pub max_tokens: Option<usize>,
    /// A JSON schema that the answer's text must follow.
    pub schema: Option<Value>,
    /// Report log probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
    /// Report them for the prompt's tokens too. `max_tokens` may then be zero.
    pub score_prompt: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prompt {
    /// Goes through the chat template. Control tokens typed in a message stay text.
    Chat(Chat),
    /// Control tokens are parsed, and a BOS token leads if the model wants one.
    Text(String),
    Tokens(Vec<u32>),
}

/// What is left out comes from the model, or else does not filter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SamplingOptions {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub seed: Option<u64>,
    /// Taken from a token's logit for each time that it is in the answer.
    pub frequency_penalty: f32,
    /// Taken from a token's logit once it is in the answer.
    pub presence_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
}

impl SamplingOptions {
    pub(crate) fn check(&self, vocab: usize) -> Result<(), Error> {
        let bounded = self.temperature.is_none_or(|value| (0.0..=MAX_TEMPERATURE).contains(&value));
        ensure(bounded, "temperature", format_args!("must be from 0 to {MAX_TEMPERATURE}"))?;
        for (name, share) in [("top_p", self.top_p), ("min_p", self.min_p)] {
            ensure(share.is_none_or(|share| (0.0..=1.0).contains(&share)), name, "must be from 0 to 1")?;
        }
        ensure(self.frequency_penalty.abs() <= 2.0, "frequency_penalty", "must be from -2 to 2")?;
        ensure(self.presence_penalty.abs() <= 2.0, "presence_penalty", "must be from -2 to 2")?;
        let sound = |&(token, bias): &(u32, f32)| (token as usize) < vocab && bias.abs() <= 100.0;
        ensure(
            self.logit_bias.len() <= MAX_BIASES && self.logit_bias.iter().all(sound),
            "logit_bias",
            format_args!("takes at most {MAX_BIASES} token ids below {vocab}, with biases from -100 to 100"),
        )
    }
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            sampling: SamplingOptions::default(),
            stop: Vec::new(),
            max_tokens: None,
            schema: None,
            logprobs: None,
            score_prompt: false,
        }
    }

    /// Checks all but the prompt and the schema, which are checked as they are tokenized and compiled.
    pub(crate) fn check(&self, text: &Text) -> Result<(), Error> {
        self.sampling.check(text.embeddings())?;
        ensure(self.max_tokens != Some(0) || self.score_prompt, "max_tokens", "must be 1 or more")?;
        ensure(
            self.logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS,
            "logprobs",
            format_args!("at most {MAX_TOP_LOGPROBS} alternatives can be reported"),
        )?;
        ensure(
            self.stop.len() <= MAX_STOPS && self.stop.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
            "stop",
            format_args!("takes at most {MAX_STOPS} strings of at most {MAX_STOP_BYTES} bytes"),
        )
    }

    /// How to draw the tokens of a checked request.
    pub(crate) fn sampling(&self, text: &Text) -> Sampling {
        let (asked, model) = (&self.sampling, text.sampling_defaults());
        Sampling {
            temperature: asked.temperature.or(model.temperature).unwrap_or(1.0),
            top_k: asked.top_k.or(model.top_k).unwrap_or(0),
            // No probability is too small for the likeliest token to stay.
            top_p: asked.top_p.or(model.top_p).unwrap_or(1.0).max(f32::MIN_POSITIVE),
            min_p: asked.min_p.or(model.min_p).unwrap_or(0.0),
            seed: asked.seed.unwrap_or_else(|| fastrand::u64(..)),
            logprobs: self.logprobs.or(self.score_prompt.then_some(0)).map(|count| count as u8),
        }
    }
}
