//! Reads a chat: its messages, tools and reasoning.

use std::collections::HashSet;

use serde_json::Value;

use super::Fields;
use crate::{Chat, Error, Message, Reasoning, Role, Tool, ToolCall, ToolChoice};

pub fn chat(fields: &mut Fields) -> Result<Chat, Error> {
    let mut chat = Chat {
        messages: fields.objects("messages")?.into_iter().map(message).collect::<Result<_, _>>()?,
        tools: fields.objects("tools")?.into_iter().map(tool).collect::<Result<_, _>>()?,
        single_call: fields.take("parallel_tool_calls")? == Some(false),
        reasoning: reasoning(fields)?,
        variables: fields.take("chat_template_kwargs")?.unwrap_or_default(),
        ..Chat::default()
    };
    chat.tool_choice = tool_choice(fields, &mut chat.tools)?;
    Ok(chat)
}

fn message(mut fields: Fields) -> Result<Message, Error> {
    let role = fields.require("role")?;
    if role != Role::Assistant && !fields.has("content") {
        return Err(fields.invalid("content", "is required"));
    }
    let mut message = Message { name: fields.take("name")?, ..Message::new(role, fields.text("content")?) };
    match role {
        Role::Assistant => {
            message.reasoning = fields.take("reasoning_content")?.or(fields.take("reasoning")?);
            message.calls = fields.objects("tool_calls")?.into_iter().map(call).collect::<Result<_, _>>()?;
        }
        Role::Tool => message.call_id = fields.take("tool_call_id")?,
        Role::System | Role::User => (),
    }
    // Clients keep notes of their own in messages, which no template reads.
    fields.finish(|name, _| {
        !["tool_calls", "function_call", "audio", "images", "reasoning_content"].contains(&name)
    })?;
    Ok(message)
}

/// The `function` of a tool, a call or a choice.
fn function(fields: &mut Fields) -> Result<Fields, Error> {
    match fields.take::<String>("type")?.as_deref() {
        None | Some("function") => fields.require_object("function"),
        Some(kind) => Err(fields.unsupported(kind, "function")),
    }
}

fn call(mut fields: Fields) -> Result<ToolCall, Error> {
    let mut function = function(&mut fields)?;
    let arguments = match function.take("arguments")? {
        Some(Value::String(json)) => json,
        object => object.map(|object| object.to_string()).unwrap_or_default(),
    };
    Ok(ToolCall { id: fields.take("id")?.unwrap_or_default(), name: function.require("name")?, arguments })
}

fn tool(mut fields: Fields) -> Result<Tool, Error> {
    let mut function = function(&mut fields)?;
    let tool = Tool {
        name: function.require("name")?,
        description: function.take("description")?,
        parameters: function.take("parameters")?,
        strict: function.take("strict")?.unwrap_or(false),
    };
    function.finish(|name, _| name == "cache_control").map(|()| tool)
}

/// A choice may narrow the `tools` to those that it allows.
fn tool_choice(fields: &mut Fields, tools: &mut Vec<Tool>) -> Result<ToolChoice, Error> {
    let mode = match fields.take::<Value>("tool_choice")? {
        None => return Ok(ToolChoice::Auto),
        Some(Value::String(mode)) => mode,
        Some(choice) if choice["type"] == "allowed_tools" => {
            let mut allowed = fields.nested("tool_choice", choice)?.require_object("allowed_tools")?;
            let names =
                allowed.objects("tools")?.into_iter().map(|mut tool| function(&mut tool)?.require("name"));
            let names: HashSet<String> = names.collect::<Result<_, _>>()?;
            tools.retain(|tool| names.contains(&tool.name));
            allowed.require("mode")?
        }
        Some(choice) => {
            return Ok(ToolChoice::Named(
                function(&mut fields.nested("tool_choice", choice)?)?.require("name")?,
            ));
        }
    };
    match mode.as_str() {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        _ => Err(fields.invalid("tool_choice", "must be auto, none, required or an object")),
    }
}

fn reasoning(fields: &mut Fields) -> Result<Reasoning, Error> {
    let budget = fields.take("reasoning_budget")?;
    let (enabled, effort) = match fields.take::<Value>("reasoning_effort")? {
        None => (None, None),
        Some(effort) if effort == "none" => (Some(false), None),
        Some(effort) => (
            Some(true),
            serde_json::from_value(effort).map_err(|cause| fields.invalid("reasoning_effort", cause))?,
        ),
    };
    Ok(Reasoning { enabled, effort, budget })
}
