//! Reads the body of `/v1/messages`.

use serde_json::{Map, Value};

use super::Fields;
use crate::{
    Chat, Error, Message, Prompt, Reasoning, Request, Role, SamplingOptions, Tool, ToolCall, ToolChoice,
};

/// Claude Code starts its system prompt with this line, which differs in each request and would defeat the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// The request, and whether to stream its answer.
pub fn read(body: &[u8]) -> Result<(Request, bool), Error> {
    let mut fields = Fields::of_body(body)?;
    let mut chat = Chat {
        messages: messages(&mut fields)?,
        tools: fields.objects("tools")?.into_iter().map(tool).collect::<Result<_, _>>()?,
        reasoning: reasoning(&mut fields)?,
        ..Chat::default()
    };
    if let Some(last) = chat.messages.pop_if(|last| last.role == Role::Assistant && last.calls.is_empty()) {
        chat.prefill = last.content;
    }
    if let Some(choice) = fields.object("tool_choice")? {
        (chat.tool_choice, chat.single_call) = tool_choice(choice)?;
    }
    let mut schema = None;
    if let Some(mut output) = fields.object("output_config")? {
        chat.reasoning.effort = output.take("effort")?;
        schema = output.object("format")?.map(self::schema).transpose()?;
        output.finish(|_, _| false)?;
    }
    let request = Request {
        sampling: SamplingOptions {
            temperature: fields.take("temperature")?,
            top_k: fields.take("top_k")?,
            top_p: fields.take("top_p")?,
            ..SamplingOptions::default()
        },
        stop: fields.take("stop_sequences")?.unwrap_or_default(),
        max_tokens: fields.take("max_tokens")?,
        schema,
        ..Request::new(Prompt::Chat(chat))
    };
    let stream = fields.take("stream")?.unwrap_or(false);
    fields.finish(changes_nothing)?;
    Ok((request, stream))
}

fn messages(fields: &mut Fields) -> Result<Vec<Message>, Error> {
    let system = fields.text("system")?;
    let system = match system.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, system)| system),
        None => &system,
    };
    let system = Some(system).filter(|system| !system.is_empty());
    let mut messages = Vec::from_iter(system.map(|system| Message::new(Role::System, system)));
    let turns = fields.objects("messages")?;
    if turns.is_empty() {
        return Err(fields.invalid("messages", "must have a message"));
    }
    for mut turn in turns {
        let role = turn.require("role")?;
        if role == Role::Tool {
            return Err(turn.invalid("role", "must be user or assistant"));
        }
        if !turn.has("content") {
            return Err(turn.invalid("content", "is required"));
        }
        turn.parts("content")?.into_iter().try_for_each(|block| add(&mut messages, role, block))?;
    }
    Ok(messages)
}

/// A tool's result is a message of its own. Any other block joins the last message, if that has its role.
fn add(messages: &mut Vec<Message>, role: Role, mut block: Fields) -> Result<(), Error> {
    let kind = block.kind()?;
    if (role, kind.as_str()) == (Role::User, "tool_result") {
        let lead = if block.take("is_error")? == Some(true) { "Error: " } else { "" };
        let result = Message::new(Role::Tool, format!("{lead}{}", block.text("content")?));
        messages.push(Message { call_id: Some(block.require("tool_use_id")?), ..result });
        return Ok(());
    }
    let mut message = messages.pop_if(|last| last.role == role).unwrap_or_else(|| Message::new(role, ""));
    let append =
        |text: &mut String, more: String| text.extend([if text.is_empty() { "" } else { "\n" }, &more]);
    match (role, kind.as_str()) {
        (_, "text") => append(&mut message.content, block.require("text")?),
        (Role::Assistant, "thinking") => {
            append(message.reasoning.get_or_insert_default(), block.require("thinking")?)
        }
        // Only Anthropic can read it.
        (Role::Assistant, "redacted_thinking") => (),
        (Role::Assistant, "tool_use") => message.calls.push(ToolCall {
            id: block.require("id")?,
            name: block.require("name")?,
            arguments: Value::from(block.require::<Map<_, _>>("input")?).to_string(),
        }),
        (Role::Assistant, kind) => return Err(block.unsupported(kind, "text, thinking, tool_use")),
        (_, kind) => return Err(block.unsupported(kind, "text, tool_result")),
    }
    messages.push(message);
    Ok(())
}

fn tool(mut fields: Fields) -> Result<Tool, Error> {
    if let Some(kind) = fields.take::<String>("type")?.filter(|kind| kind != "custom") {
        return Err(fields.unsupported(&kind, "custom"));
    }
    let tool = Tool {
        name: fields.require("name")?,
        description: fields.take("description")?,
        parameters: Some(fields.require("input_schema")?),
        strict: fields.take("strict")?.unwrap_or(false),
    };
    fields
        .finish(|name, value| ["cache_control", "eager_input_streaming"].contains(&name) || value == false)?;
    Ok(tool)
}

/// And whether there is to be a single call.
fn tool_choice(mut fields: Fields) -> Result<(ToolChoice, bool), Error> {
    let choice = match fields.kind()?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(fields.require("name")?),
        kind => return Err(fields.unsupported(kind, "auto, none, any, tool")),
    };
    let single = fields.take("disable_parallel_tool_use")?.unwrap_or(false);
    fields.finish(|_, _| false).map(|()| (choice, single))
}

fn reasoning(fields: &mut Fields) -> Result<Reasoning, Error> {
    let off = Reasoning { enabled: Some(false), ..Reasoning::default() };
    let Some(mut thinking) = fields.object("thinking")? else { return Ok(off) };
    let budget = thinking.take("budget_tokens")?;
    let enabled = match thinking.kind()?.as_str() {
        "disabled" => Some(false),
        "adaptive" => None,
        "enabled" => Some(true),
        kind => return Err(thinking.unsupported(kind, "enabled, adaptive, disabled")),
    };
    thinking.finish(|name, _| name == "display").map(|()| Reasoning { enabled, budget, effort: None })
}

fn schema(mut format: Fields) -> Result<Value, Error> {
    match format.kind()?.as_str() {
        "json_schema" => format.require("schema"),
        kind => Err(format.unsupported(kind, "json_schema")),
    }
}

/// Whether the answer is the same with this parameter as without it.
fn changes_nothing(name: &str, value: &Value) -> bool {
    match name {
        "model" | "metadata" | "service_tier" | "cache_control" | "inference_geo" => true,
        "context_management" => {
            value["edits"].as_array().is_some_and(|edits| edits.iter().all(|edit| edit["keep"] == "all"))
        }
        _ => false,
    }
}
