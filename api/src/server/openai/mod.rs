//! OpenAI's protocol. Its two endpoints differ only in what [`Endpoint`] holds.

mod chat;
mod completions;
mod options;

use std::convert::Infallible;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
pub use chat::Chat;
pub use completions::Completions;
use futures_util::{Stream, StreamExt, stream};
use options::Options;
use serde_json::{Value, json};
use tandem_step::Sampled;

use super::fields::Fields;
use super::{Failure, Server};
use crate::{Answer, Error, Finish, Piece, Prompt, Text, Usage, generate};

/// Stands for a probability of zero, since JSON has no infinity.
const LOWEST_LOGPROB: f32 = -9999.0;

pub trait Endpoint: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    const DEFAULT_MAX_TOKENS: Option<usize>;

    /// Takes the prompt from a request.
    fn read(fields: &mut Fields) -> Result<(Self, Prompt), Error>;
    /// Takes from a request how many alternatives to report, if it wants log probabilities.
    fn read_logprobs(fields: &mut Fields) -> Result<Option<u8>, Error>;
    /// The key and value under which a choice holds its text.
    fn content(&mut self, text: String, streaming: bool) -> (&'static str, Value);
    /// A choice's `logprobs`, for the tokens that follow those of the last call.
    fn logprobs(&mut self, text: &Text, tokens: &[&Sampled]) -> Value;
}

pub async fn answer<E: Endpoint>(
    State(server): State<Server>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Failure> {
    let body = body?;
    let reading = tokio::task::spawn_blocking(move || Options::<E>::read(&body));
    let Options { endpoint, request, stream, include_usage } = reading.await.map_err(Error::from)??;
    let answer = generate(&server.coordinator, &server.text, request).await?;
    let head = json!({
        "id": format!("{}-{:032x}", E::ID_PREFIX, fastrand::u128(..)),
        "object": if stream { E::CHUNK_OBJECT } else { E::OBJECT },
        "created": jiff::Timestamp::now().as_second(),
        "model": server.coordinator.status().model,
    });
    let reply = Reply { server, endpoint, answer, head };
    if stream {
        Ok(Sse::new(reply.events(include_usage)).keep_alive(KeepAlive::default()).into_response())
    } else {
        Ok(Json(reply.whole().await?).into_response())
    }
}

struct Reply<E> {
    server: Server,
    endpoint: E,
    answer: Answer,
    /// The fields that every chunk repeats.
    head: Value,
}

impl<E: Endpoint> Reply<E> {
    async fn whole(mut self) -> Result<Value, Failure> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.server.next_piece(&mut self.answer).await {
            pieces.push(piece?);
        }
        let mut reply = self.object(&pieces, false);
        reply["usage"] = pieces.last().and_then(|piece| piece.end).map(|end| usage(end.usage)).into();
        Ok(reply)
    }

    fn events(self, include_usage: bool) -> impl Stream<Item = Result<Event, Infallible>> {
        let chunks = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            let (chunks, more) = match reply.server.next_piece(&mut reply.answer).await? {
                Ok(piece) => (reply.chunks(&piece, include_usage), piece.end.is_none()),
                Err(failure) => (vec![failure.body().to_string()], false),
            };
            Some((stream::iter(chunks), more.then_some(reply)))
        });
        chunks.flatten().map(|data| Ok(Event::default().data(data)))
    }

    fn chunks(&mut self, piece: &Piece, include_usage: bool) -> Vec<String> {
        if piece.text.is_empty() && piece.sampled.logprobs.is_none() && piece.end.is_none() {
            return Vec::new();
        }
        let mut chunk = self.object(std::slice::from_ref(piece), true);
        if include_usage {
            chunk["usage"] = Value::Null;
        }
        let mut chunks = vec![chunk.to_string()];
        if let Some(end) = piece.end {
            if include_usage {
                (chunk["choices"], chunk["usage"]) = (json!([]), usage(end.usage));
                chunks.push(chunk.to_string());
            }
            chunks.push("[DONE]".into());
        }
        chunks
    }

    /// A response or a chunk that holds these pieces.
    fn object(&mut self, pieces: &[Piece], streaming: bool) -> Value {
        let (key, content) =
            self.endpoint.content(pieces.iter().map(|piece| &*piece.text).collect(), streaming);
        let tokens = Vec::from_iter(pieces.iter().map(|piece| &piece.sampled));
        let asked = tokens.iter().any(|token| token.logprobs.is_some());
        let logprobs = asked.then(|| self.endpoint.logprobs(&self.server.text, &tokens));
        let finish = pieces.last().and_then(|piece| piece.end).map(|end| match end.finish {
            Finish::Stop => "stop",
            Finish::Length => "length",
        });
        let mut object = self.head.clone();
        object["choices"] =
            json!([{"index": 0, key: content, "logprobs": logprobs, "finish_reason": finish}]);
        object
    }
}

fn usage(Usage { prompt_tokens, completion_tokens }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    })
}

/// A token as a string. One that is not whole characters reads `bytes:\xe2\x82`.
fn token_name(bytes: &[u8]) -> String {
    let escapes = || bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", escapes()), String::from)
}

pub async fn models(server: State<Server>) -> Json<Value> {
    Json(json!({"object": "list", "data": [model(server).await.0]}))
}

/// Every name is a name of the one model.
pub async fn model(State(server): State<Server>) -> Json<Value> {
    let status = server.coordinator.status();
    Json(json!({
        "id": status.model,
        "object": "model",
        "created": server.started,
        "owned_by": "tandem",
        "max_model_len": status.context,
    }))
}
