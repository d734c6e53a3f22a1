//! What every protocol asks for, and the one place where it is checked.

use serde::Serialize;
use tandem_step::{MAX_TOP_LOGPROBS, Sampling};

use crate::Error;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub prompt: Prompt,
    pub sampling: Sampling,
    /// The answer ends before the first of these that it would contain.
    pub stop: Vec<String>,
    /// The answer also ends when the context is full.
    pub max_tokens: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prompt {
    /// Goes through the chat template. Control tokens typed in a message stay text.
    Chat(Vec<Message>),
    /// Control tokens are parsed, and a BOS token leads if the model wants one.
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// The speaker's name, for the templates that show it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), name: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    User,
    Assistant,
}

impl Request {
    /// Checks all but the prompt, which is checked as it is tokenized.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Sampling { temperature, top_p, min_p, logprobs, .. } = self.sampling;
        let ensure = |holds: bool, parameter: &str, problem: &str| {
            if holds { Ok(()) } else { Err(Error::invalid(parameter, problem)) }
        };
        ensure(
            temperature >= 0.0 && temperature.is_finite(),
            "temperature",
            "must be 0 or more, and finite",
        )?;
        ensure((0.0..=1.0).contains(&top_p), "top_p", "must be from 0 to 1")?;
        ensure((0.0..=1.0).contains(&min_p), "min_p", "must be from 0 to 1")?;
        ensure(self.max_tokens != Some(0), "max_tokens", "must be 1 or more")?;
        ensure(
            usize::from(logprobs.unwrap_or(0)) <= MAX_TOP_LOGPROBS,
            "logprobs",
            &format!("at most {MAX_TOP_LOGPROBS} alternatives can be reported"),
        )?;
        ensure(
            self.stop.len() <= MAX_STOPS && self.stop.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
            "stop",
            &format!("takes at most {MAX_STOPS} strings of at most {MAX_STOP_BYTES} bytes"),
        )
    }
}
