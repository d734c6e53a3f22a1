//! Makes the text of a chat. What the template cannot show of tools is put into the messages' own text.

use serde_json::{Map, Value, json};

use super::dialect::Dialect;
use super::template::Template;
use super::tojson::dumps;
use super::vocabulary::{Trust, Vocabulary};
use crate::calls::{Body, Format};
use crate::chat::object_or_wrapped;
use crate::error::ensure;
use crate::thought::{CLOSE, OPEN, Stage, Thought};
use crate::{Chat, Error, Message, Role, Tool, ToolCall};

/// The template's variables that a request sets by other means.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
/// The variables by which templates turn reasoning on and off.
const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const LESSON: &str = "To call a function, write its name and arguments as JSON between tags, like this:\n\
    <tool_call>\n{\"name\": \"function name\", \"arguments\": {\"parameter\": \"value\"}}\n</tool_call>\n\
    Its result will come between <tool_response> tags. These are the functions:";

pub struct Writer<'a> {
    pub template: &'a Template,
    pub dialect: &'a Dialect,
    pub vocabulary: &'a Vocabulary,
}

pub struct Written {
    pub text: String,
    /// Where reasoning stands at the end of the text, if the model can reason.
    pub thought: Option<Thought>,
    pub budget: Option<usize>,
}

impl Writer<'_> {
    pub fn write(&self, chat: &Chat) -> Result<Written, Error> {
        chat.check()?;
        let Dialect { format, thought_tags, .. } = *self.dialect;
        let unknown = "this model's template writes calls in a format that is not supported";
        ensure(chat.offered().is_empty() || format.is_some(), "tools", unknown)?;
        let wanted = chat.reasoning.enabled == Some(true);
        ensure(!wanted || thought_tags.is_some(), "reasoning_effort", "this model does not reason")?;
        ensure(
            !wanted || chat.prefill.is_empty(),
            "reasoning_effort",
            "an answer that has begun cannot reason",
        )?;
        let enabled = if chat.prefill.is_empty() { chat.reasoning.enabled } else { Some(false) };

        let tools = Vec::from_iter(chat.offered().iter().map(|tool| self.tool(tool)));
        let mut messages = self.messages(&chat.messages);
        if !tools.is_empty() && !self.dialect.shows_tools {
            self.teach(&mut messages, &tools);
        }
        let tools = if tools.is_empty() { Value::Null } else { tools.into() };
        let mut text = (self.template.render(&messages, &tools, true, &self.variables(chat, enabled)?))
            .map_err(|cause| {
                Error::invalid("messages", format!("the model's chat template refused them: {cause}"))
            })?;
        ensure(!text.is_empty(), "messages", "the model's chat template made no text of them")?;

        // A template need not have a switch, and some always open the reasoning.
        let off = enabled == Some(false);
        let mut stage = Stage::Before;
        if thought_tags.is_some() && text.trim_end().ends_with(OPEN) {
            stage = Stage::Within(0);
            if off {
                text += &format!("\n{CLOSE}\n\n");
            }
        }
        if text.trim_end().ends_with(CLOSE) {
            stage = Stage::After;
        }
        text += &self.vocabulary.disarm(&chat.prefill, Trust::Tags);
        let call = (format.filter(|format| format.body == Body::Xml && !chat.offered().is_empty()))
            .and_then(|format| self.vocabulary.id(format.markers[0]));
        let thought = thought_tags.filter(|_| chat.prefill.is_empty()).map(|(open, close)| Thought {
            open,
            close,
            call,
            stage,
        });
        Ok(Written { text, thought, budget: if off { Some(0) } else { chat.reasoning.most_tokens() } })
    }

    fn variables(&self, chat: &Chat, enabled: Option<bool>) -> Result<Map<String, Value>, Error> {
        let mut variables = Map::new();
        variables.extend(enabled.into_iter().flat_map(|on| SWITCHES.map(|name| (name.into(), on.into()))));
        variables.extend(chat.reasoning.effort.map(|effort| ("reasoning_effort".into(), json!(effort))));
        for (name, value) in &chat.variables {
            let problem = format_args!("{name:?} is set by the rest of the request");
            let contradicts = SWITCHES.contains(&name.as_str()) && enabled.is_some_and(|on| *value != on);
            ensure(!RESERVED.contains(&name.as_str()) && !contradicts, "chat_template_kwargs", problem)?;
            variables.insert(name.clone(), self.disarm(value, Trust::Nothing));
        }
        Ok(variables)
    }

    fn tool(&self, Tool { name, description, parameters, .. }: &Tool) -> Value {
        let function =
            without_nulls(json!({"name": name, "description": description, "parameters": parameters}));
        json!({"type": "function", "function": self.disarm(&function, Trust::Nothing)})
    }

    /// A message whose role the template cannot show there takes another. It then shares a turn with its neighbours of
    /// that role, as roles may have to alternate.
    fn messages(&self, messages: &[Message]) -> Vec<Value> {
        let (mut written, mut was_recast) = (Vec::<Value>::with_capacity(messages.len()), false);
        for message in messages {
            let mut value = self.message(message);
            let recast = match (message.role, written.last()) {
                (Role::Tool, _) if !self.dialect.shows_results => {
                    Some(("user", format!("<tool_response>\n{}\n</tool_response>", content(&value))))
                }
                (Role::System, Some(last)) if !self.dialect.shows_later_system => {
                    Some((if last["role"] == "system" { "system" } else { "user" }, content(&value).into()))
                }
                _ => None,
            };
            let shares = std::mem::replace(&mut was_recast, recast.is_some()) || recast.is_some();
            if let Some((role, content)) = recast {
                value = json!({"role": role, "content": content});
            }
            let turn = written.last_mut().filter(|last| shares && last["role"] == value["role"]);
            match turn.map(|turn| &mut turn["content"]) {
                Some(Value::String(text)) => {
                    text.extend([if message.role == Role::Tool { "\n" } else { "\n\n" }, content(&value)])
                }
                _ => written.push(value),
            }
        }
        written
    }

    fn message(&self, message: &Message) -> Value {
        let trust =
            if matches!(message.role, Role::User | Role::Tool) { Trust::Nothing } else { Trust::Tags };
        let disarm = |text: &String| self.vocabulary.disarm(text, trust);
        let (mut content, mut calls) = (disarm(&message.content), Vec::new());
        calls.extend(message.calls.iter().map(|call| self.disarm(&self.call(call), trust)));
        if let Some(format) = self.dialect.format.filter(|_| !self.dialect.shows_calls && !calls.is_empty()) {
            content += if content.is_empty() { "" } else { "\n" };
            content += &spell(format, calls.drain(..));
        }
        let mut value = without_nulls(json!({
            "role": message.role,
            "name": message.name.as_ref().map(|name| self.vocabulary.disarm_name(name, trust)),
            "reasoning_content": message.reasoning.as_ref().map(disarm),
            "tool_calls": (!calls.is_empty()).then_some(calls),
            "tool_call_id": message.call_id.as_ref().map(|id| disarm(&self.id(id))),
        }));
        value["content"] = content.into();
        value
    }

    fn call(&self, call: &ToolCall) -> Value {
        let (name, arguments) =
            (self.vocabulary.disarm_name(&call.name, Trust::Nothing), object_or_wrapped(&call.arguments));
        json!({"id": self.id(&call.id), "type": "function", "function": {"name": name, "arguments": arguments}})
    }

    fn id(&self, id: &str) -> String {
        let is_short = id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !is_short && self.dialect.format.is_some_and(|format| format.short_ids) {
            return blake3::hash(id.as_bytes()).to_hex()[..9].into();
        }
        id.into()
    }

    /// Adds the tools to the system message, or to the first if there can be none.
    fn teach(&self, messages: &mut Vec<Value>, tools: &[Value]) {
        let lesson =
            tools.iter().fold(LESSON.to_owned(), |text, tool| text + "\n" + &dumps(&tool["function"]));
        let first = &mut messages[0];
        if first["role"] == "system" {
            first["content"] = format!("{}\n\n{lesson}", content(first)).into();
        } else if self.dialect.shows_system {
            messages.insert(0, json!({"role": "system", "content": lesson}));
        } else {
            first["content"] = format!("{lesson}\n\n{}", content(first)).into();
        }
    }

    /// With every string and key disarmed.
    fn disarm(&self, value: &Value, trust: Trust) -> Value {
        let member =
            |(key, value): (&String, _)| (self.vocabulary.disarm_name(key, trust), self.disarm(value, trust));
        match value {
            Value::String(text) => self.vocabulary.disarm(text, trust).into(),
            Value::Array(items) => items.iter().map(|item| self.disarm(item, trust)).collect(),
            Value::Object(members) => members.iter().map(member).collect(),
            plain => plain.clone(),
        }
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn without_nulls(mut value: Value) -> Value {
    value.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
    value
}

/// Calls as the model writes them.
fn spell(format: &Format, calls: impl Iterator<Item = Value>) -> String {
    let key = if let Body::Json(key) = format.body { key } else { "arguments" };
    let call =
        |call: Value| dumps(&json!({"name": call["function"]["name"], key: call["function"]["arguments"]}));
    format!(
        "{}{}{}",
        format.open,
        Vec::from_iter(calls.map(call)).join(format.between.unwrap_or("; ")),
        format.close
    )
}
