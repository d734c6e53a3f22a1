//! Anthropic's protocol.

mod request;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::fields::Fields;
use super::{Failure, Protocol, Server, Updates, event_stream};
use crate::chat::object_or_wrapped;
use crate::error::aside;
use crate::generate::Prepared;
use crate::{End, Error, Finish, Piece, Update, Usage};

pub const MESSAGES: &str = "/v1/messages";
/// OpenAI's names of parameters, and Anthropic's.
const NAMES: [(&str, &str); 3] = [
    ("stop", "stop_sequences"),
    ("reasoning_effort", "thinking"),
    ("response_format", "output_config.format"),
];

type Body = Result<Bytes, BytesRejection>;

pub async fn answer(State(server): State<Server>, body: Body) -> Response {
    let answer = async {
        let (body, text) = (body?, server.text.clone());
        let prepare = move || {
            let (request, stream) = request::read(&body)?;
            Ok((Prepared::new(&text, request).map_err(|error| error.renamed(&NAMES))?, stream))
        };
        let (prepared, stream) = aside(prepare).await?;
        let updates = server.queue(&prepared, 0).await?;
        let reply = Reply { server, started: false, blocks: 0, open: None };
        Ok(if stream { reply.events(updates) } else { Json(reply.whole(updates).await?).into_response() })
    };
    answer.await.unwrap_or_else(refuse)
}

pub async fn count_tokens(State(server): State<Server>, body: Body) -> Response {
    let count = async {
        let body = body?;
        let tokenize = move || server.text.tokenize(&request::read(&body)?.0.prompt);
        let tokens = aside(tokenize).await.map_err(|error| error.renamed(&NAMES))?;
        Ok(Json(json!({"input_tokens": tokens.len()})).into_response())
    };
    count.await.unwrap_or_else(refuse)
}

fn refuse(failure: Failure) -> Response {
    failure.respond(Protocol::Anthropic)
}

struct Reply {
    server: Server,
    started: bool,
    /// Content blocks that have ended.
    blocks: usize,
    /// The `type` of the block under way.
    open: Option<&'static str>,
}

impl Reply {
    async fn whole(self, mut updates: Updates) -> Result<Value, Error> {
        let (mut pieces, mut message) = (Vec::new(), Value::Null);
        while let Some(update) = updates.next().await.transpose()? {
            update.pieces.into_iter().for_each(|piece| piece.add_to(&mut pieces));
            if let Some(end) = update.end {
                message = self.message(update.usage);
                (message["stop_reason"], message["stop_sequence"]) = stop(&end);
                message["integrity"] = self.server.integrity(&end.repairs);
            }
        }
        let mut blocks: Vec<Value> = Vec::new();
        for piece in pieces {
            match (piece, blocks.last_mut()) {
                (Piece::Arguments(arguments), Some(call)) => call["input"] = object_or_wrapped(&arguments),
                (piece, _) => blocks.push(block(piece)),
            }
        }
        message["content"] = blocks.into();
        Ok(message)
    }

    fn events(mut self, updates: Updates) -> Response {
        let events =
            updates.flat_map(move |update| {
                stream::iter(update.map_or_else(
                    |error| vec![Failure::from(error).anthropic()],
                    |update| self.update(update),
                ))
            });
        event_stream(events.map(|data| {
            Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
        }))
    }

    fn update(&mut self, Update { pieces, usage, end, .. }: Update) -> Vec<Value> {
        let mut events = Vec::new();
        // Only with the first token is it known how much of the prompt was cached.
        if !std::mem::replace(&mut self.started, true) {
            events.push(json!({"type": "message_start", "message": self.message(usage)}));
        }
        for piece in pieces {
            let (kind, delta) = match &piece {
                Piece::Text(text) => ("text", json!({"type": "text_delta", "text": text})),
                Piece::Reasoning(text) => ("thinking", json!({"type": "thinking_delta", "thinking": text})),
                Piece::Arguments(json) => {
                    ("tool_use", json!({"type": "input_json_delta", "partial_json": json}))
                }
                Piece::Call { .. } => ("tool_use", Value::Null),
            };
            if self.open != Some(kind) || delta.is_null() {
                self.close(&mut events);
                self.open = Some(kind);
                let empty = match piece {
                    Piece::Text(_) => Piece::Text(String::new()),
                    Piece::Reasoning(_) => Piece::Reasoning(String::new()),
                    call => call,
                };
                events.push(json!({"type": "content_block_start", "index": self.blocks, "content_block": block(empty)}));
            }
            if !delta.is_null() {
                events.push(json!({"type": "content_block_delta", "index": self.blocks, "delta": delta}));
            }
        }
        if let Some(end) = end {
            self.close(&mut events);
            let (reason, sequence) = stop(&end);
            events.push(json!({
                "type": "message_delta",
                "delta": {"stop_reason": reason, "stop_sequence": sequence},
                "usage": self::usage(usage),
                "integrity": self.server.integrity(&end.repairs),
            }));
            events.push(json!({"type": "message_stop"}));
        }
        events
    }

    fn close(&mut self, events: &mut Vec<Value>) {
        if self.open.take().is_some() {
            events.push(json!({"type": "content_block_stop", "index": self.blocks}));
            self.blocks += 1;
        }
    }

    /// With nothing said yet.
    fn message(&self, usage: Usage) -> Value {
        json!({
            "id": format!("msg_{:032x}", fastrand::u128(..)),
            "type": "message",
            "role": "assistant",
            "model": self.server.coordinator.status().model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": self::usage(usage),
        })
    }
}

fn block(piece: Piece) -> Value {
    match piece {
        Piece::Text(text) | Piece::Arguments(text) => json!({"type": "text", "text": text}),
        // Nothing is signed here, and no signature is checked.
        Piece::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Piece::Call { id, name } => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
    }
}

/// The `stop_reason` and the `stop_sequence`.
fn stop(end: &End) -> (Value, Value) {
    match &end.finish {
        Finish::Stop => ("end_turn".into(), Value::Null),
        Finish::StopString(stop) => ("stop_sequence".into(), stop.as_str().into()),
        Finish::Calls => ("tool_use".into(), Value::Null),
        Finish::Length => ("max_tokens".into(), Value::Null),
    }
}

fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    })
}
