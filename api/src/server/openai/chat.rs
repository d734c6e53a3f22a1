//! `/v1/chat/completions`.

use serde_json::{Value, json};

use super::{Endpoint, Fields, LOWEST_LOGPROB, messages, token_name};
use crate::{Error, Message, Piece, Prompt, Request, Text, ToolCall, Update, join};

#[derive(Clone, Default)]
pub struct Chat {
    role_sent: bool,
    calls_sent: usize,
}

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn read(fields: &mut Fields, _: &Text) -> Result<Vec<(Self, Request)>, Error> {
        let request = Request::new(Prompt::Chat(messages::chat(fields)?));
        let logprobs =
            match (fields.take("logprobs")?.unwrap_or(false), fields.take("top_logprobs")?.unwrap_or(0)) {
                (false, 1..) => return Err(fields.invalid("top_logprobs", "needs logprobs to be true")),
                (wanted, alternatives) => wanted.then_some(alternatives),
            };
        Ok(vec![(Self::default(), Request { logprobs, ..request })])
    }

    fn content(&mut self, pieces: Vec<Piece>, streaming: bool) -> (&'static str, Value) {
        let mut calls = Vec::new();
        if let Some(Piece::Arguments(more)) = pieces.first() {
            calls.push(json!({"index": self.calls_sent - 1, "function": {"arguments": more}}));
        }
        let Message { content, reasoning, calls: new_calls, .. } = join(pieces);
        for ToolCall { id, name, arguments } in new_calls {
            let mut call =
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
            if streaming {
                call["index"] = self.calls_sent.into();
            }
            calls.push(call);
            self.calls_sent += 1;
        }

        let mut message = json!({});
        if !std::mem::replace(&mut self.role_sent, true) {
            message["role"] = "assistant".into();
        }
        let silent = content.is_empty() && (!calls.is_empty() || streaming && reasoning.is_some());
        message["content"] = (!silent).then_some(content).into();
        if let Some(reasoning) = reasoning {
            message["reasoning_content"] = reasoning.into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        (if streaming { "delta" } else { "message" }, message)
    }

    fn logprobs(&mut self, text: &Text, updates: &[Update]) -> Value {
        let entry = |token, logprob: f32| {
            let bytes = text.token_bytes(token);
            json!({"token": token_name(bytes), "logprob": logprob.max(LOWEST_LOGPROB), "bytes": bytes})
        };
        let content = updates.iter().flat_map(|update| &update.sampled).filter_map(|sampled| {
            let logprobs = sampled.logprobs.as_ref()?;
            let mut chosen = entry(sampled.token, logprobs.chosen);
            chosen["top_logprobs"] =
                logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            Some(chosen)
        });
        json!({"content": Value::from_iter(content)})
    }
}
