//! OpenAI's protocol. Its two endpoints differ only in what [`Endpoint`] holds.

mod chat;
mod completions;
mod messages;
mod options;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
pub use chat::Chat;
pub use completions::Completions;
use futures_util::{Stream, StreamExt, stream};
use options::Options;
use serde_json::{Value, json};
use tandem_coordinator::Incident;

use super::fields::Fields;
use super::{Failure, Server, event_stream};
use crate::error::aside;
use crate::{Error, Finish, Piece, Request, Text, Update, Usage};

/// Stands for a probability of zero, since JSON has no infinity.
const LOWEST_LOGPROB: f32 = -9999.0;

/// A value of this type words one choice.
pub trait Endpoint: Clone + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// Takes the prompts, and the parameters that only this endpoint has.
    fn read(fields: &mut Fields, text: &Text) -> Result<Vec<(Self, Request)>, Error>;
    /// Learns the prompt's tokens.
    fn begin(&mut self, _text: &Text, _prompt: &[u32]) {}
    /// The key and value under which a choice holds these pieces.
    fn content(&mut self, pieces: Vec<Piece>, streaming: bool) -> (&'static str, Value);
    /// A choice's `logprobs`, for the updates that follow those of the last call.
    fn logprobs(&mut self, text: &Text, updates: &[Update]) -> Value;
}

pub async fn answer<E: Endpoint>(
    State(server): State<Server>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Failure> {
    let (body, text) = (body?, server.text.clone());
    let Options { prompts, n, logprobs, stream, include_usage } =
        aside(move || Options::<E>::read(&body, &text)).await?;
    let (mut choices, mut answers) = (Vec::new(), Vec::new());
    for (choice, prepared) in prompts {
        for draw in 0..n {
            let index = choices.len();
            answers.push(server.queue(&prepared, draw as u64).await?.map(move |update| Ok((index, update?))));
            choices.push(choice.clone());
        }
    }
    let head = json!({
        "id": format!("{}-{:032x}", E::ID_PREFIX, fastrand::u128(..)),
        "object": if stream { E::CHUNK_OBJECT } else { E::OBJECT },
        "created": jiff::Timestamp::now().as_second(),
        "model": server.coordinator.status().model,
    });
    let (open, usage, repairs) = (choices.len(), Usage::default(), Vec::new());
    let reply = Reply { server, head, choices, n, logprobs, open, usage, repairs };
    let updates = stream::select_all(answers);
    if stream { Ok(event_stream(reply.events(updates, include_usage))) } else { reply.whole(updates).await }
}

/// Each with the index of its choice.
trait Updates: Stream<Item = Result<(usize, Update), Error>> + Send + Unpin {}

impl<T: Stream<Item = Result<(usize, Update), Error>> + Send + Unpin> Updates for T {}

struct Reply<E> {
    server: Server,
    /// The fields that every chunk repeats.
    head: Value,
    choices: Vec<E>,
    /// Choices for each prompt.
    n: usize,
    logprobs: bool,
    /// Choices that have not ended.
    open: usize,
    /// Of the choices that have, as are the repairs.
    usage: Usage,
    repairs: Vec<Incident>,
}

impl<E: Endpoint> Reply<E> {
    async fn whole(mut self, mut updates: impl Updates) -> Result<Response, Failure> {
        let mut answers = vec![Vec::new(); self.choices.len()];
        while let Some((index, update)) = updates.next().await.transpose()? {
            answers[index].push(update);
        }
        // The scores of a long prompt are megabytes of JSON.
        let write = move || {
            let mut reply = self.head.take();
            reply["choices"] =
                answers.iter().enumerate().map(|(index, all)| self.choice(index, all, false)).collect();
            (reply["usage"], reply["integrity"]) = (self.usage(), self.server.integrity(&self.repairs));
            Ok(Json(reply).into_response())
        };
        Ok(aside(write).await?)
    }

    fn events(self, updates: impl Updates, include_usage: bool) -> impl Stream<Item = Event> {
        let chunks = stream::unfold(Some((self, updates)), move |state| async move {
            let (mut reply, mut updates) = state?;
            Some(match updates.next().await? {
                Ok((index, update)) => (reply.chunks(index, update, include_usage), Some((reply, updates))),
                Err(error) => (vec![Failure::from(error).openai().to_string()], None),
            })
        });
        chunks.flat_map(stream::iter).map(|data| Event::default().data(data))
    }

    fn chunks(&mut self, index: usize, update: Update, include_usage: bool) -> Vec<String> {
        if update.pieces.is_empty() && !self.logprobs && update.end.is_none() {
            return Vec::new();
        }
        let mut chunk = self.head.clone();
        chunk["choices"] = vec![self.choice(index, &[update], true)].into();
        if include_usage {
            chunk["usage"] = Value::Null;
        }
        if self.open > 0 {
            return vec![chunk.to_string()];
        }
        chunk["integrity"] = self.server.integrity(&self.repairs);
        let mut chunks = vec![chunk.to_string()];
        if include_usage {
            (chunk["choices"], chunk["usage"]) = (json!([]), self.usage());
            chunks.push(chunk.to_string());
        }
        chunks.push("[DONE]".into());
        chunks
    }

    fn choice(&mut self, index: usize, updates: &[Update], streaming: bool) -> Value {
        let choice = &mut self.choices[index];
        let pieces = updates.iter().flat_map(|update| &update.pieces).cloned().collect();
        let (key, content) = choice.content(pieces, streaming);
        let logprobs = self.logprobs.then(|| choice.logprobs(&self.server.text, updates));
        let finish = updates.last().and_then(|last| self.end(index, last));
        let fields = [
            ("index", index.into()),
            (key, content),
            ("logprobs", logprobs.into()),
            ("finish_reason", finish.into()),
        ];
        Value::from_iter::<[(&str, Value); 4]>(fields)
    }

    /// If the choice ends here, counts it and says why it does.
    fn end(&mut self, index: usize, Update { usage, end, .. }: &Update) -> Option<&'static str> {
        let end = end.as_ref()?;
        self.open -= 1;
        if index.is_multiple_of(self.n) {
            self.usage.prompt_tokens += usage.prompt_tokens;
            self.usage.cached_tokens += usage.cached_tokens;
        }
        self.usage.completion_tokens += usage.completion_tokens;
        self.usage.reasoning_tokens += usage.reasoning_tokens;
        self.repairs.extend_from_slice(&end.repairs);
        self.repairs.sort_by_key(|incident| incident.number);
        self.repairs.dedup();
        Some(match end.finish {
            Finish::Stop | Finish::StopString(_) => "stop",
            Finish::Calls => "tool_calls",
            Finish::Length => "length",
        })
    }

    fn usage(&self) -> Value {
        let Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens } = self.usage;
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        })
    }
}

/// A token as a string. One that is not whole characters reads `bytes:\xe2\x82`.
fn token_name(bytes: &[u8]) -> String {
    let escapes = || bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", escapes()), String::from)
}
