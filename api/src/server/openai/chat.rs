//! `/v1/chat/completions`.

use serde_json::{Value, json};
use tandem_step::Sampled;

use super::{Endpoint, Fields, LOWEST_LOGPROB, token_name};
use crate::{Error, Message, Prompt, Role, Text};

pub struct Chat {
    role_sent: bool,
}

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const DEFAULT_MAX_TOKENS: Option<usize> = None;

    fn read(fields: &mut Fields) -> Result<(Self, Prompt), Error> {
        let messages = fields.require::<Vec<Value>>("messages")?.into_iter().enumerate();
        let messages =
            messages.map(|(index, value)| message(fields.nested(&format!("messages[{index}]"), value)?));
        Ok((Self { role_sent: false }, Prompt::Chat(messages.collect::<Result<_, _>>()?)))
    }

    fn read_logprobs(fields: &mut Fields) -> Result<Option<u8>, Error> {
        match (fields.take("logprobs")?.unwrap_or(false), fields.take("top_logprobs")?.unwrap_or(0)) {
            (false, 1..) => Err(fields.invalid("top_logprobs", "needs logprobs to be true")),
            (wanted, alternatives) => Ok(wanted.then_some(alternatives)),
        }
    }

    fn content(&mut self, text: String, streaming: bool) -> (&'static str, Value) {
        let message = if std::mem::replace(&mut self.role_sent, true) {
            json!({"content": text})
        } else {
            json!({"role": "assistant", "content": text})
        };
        (if streaming { "delta" } else { "message" }, message)
    }

    fn logprobs(&mut self, text: &Text, tokens: &[&Sampled]) -> Value {
        let entry = |token, logprob: f32| {
            let bytes = text.token_bytes(token);
            json!({"token": token_name(bytes), "logprob": logprob.max(LOWEST_LOGPROB), "bytes": bytes})
        };
        let content = tokens.iter().filter_map(|sampled| {
            let logprobs = sampled.logprobs.as_ref()?;
            let mut chosen = entry(sampled.token, logprobs.chosen);
            chosen["top_logprobs"] =
                logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            Some(chosen)
        });
        json!({"content": Value::from_iter(content)})
    }
}

fn message(mut fields: Fields) -> Result<Message, Error> {
    let role = match fields.require::<String>("role")?.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        role => {
            let problem =
                format!("{role:?} is not supported (supported: system, developer, user, assistant)");
            return Err(fields.invalid("role", problem));
        }
    };
    let content = match fields.take("content")? {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let parts = parts.into_iter().enumerate();
            let texts =
                parts.map(|(index, part)| text_part(fields.nested(&format!("content[{index}]"), part)?));
            texts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        None if role == Role::Assistant => String::new(),
        _ => return Err(fields.invalid("content", "must be a string or a list of text parts")),
    };
    let name = fields.take("name")?;
    // Clients keep notes of their own in messages, which no template reads.
    fields.finish(|name, _| {
        !["tool_calls", "function_call", "audio", "images", "reasoning_content"].contains(&name)
    })?;
    Ok(Message { role, content, name })
}

fn text_part(mut fields: Fields) -> Result<String, Error> {
    match fields.require::<String>("type")?.as_str() {
        "text" => fields.require("text"),
        kind => Err(fields.invalid("type", format!("{kind:?} is not supported; only text is"))),
    }
}
