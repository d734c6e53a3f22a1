//! A conversation, with the tools that the model may call and how much it may reason.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Error;
use crate::error::ensure;

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Text that the answer continues, as if the model had written it.
    pub prefill: String,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The answer ends with its first call.
    pub single_call: bool,
    pub reasoning: Reasoning,
    /// More variables for the chat template.
    pub variables: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// The speaker's name, for the templates that show it.
    pub name: Option<String>,
    /// The assistant's.
    pub reasoning: Option<String>,
    /// The assistant's.
    pub calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object, unless the model wrote it badly or was cut off.
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema of the arguments.
    pub parameters: Option<Map<String, Value>>,
    /// The arguments are held to the schema even if the model chooses whether to call.
    pub strict: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reasoning {
    /// Left out, the template decides.
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// The tokens after which reasoning is closed. It overrides that of `effort`.
    pub budget: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    Minimal,
    Low,
    Medium,
    #[serde(alias = "xhigh", alias = "max")]
    High,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), name: None, reasoning: None, calls: Vec::new(), call_id: None }
    }
}

/// A call's arguments as an object, if they are one. No text at all is no arguments.
pub fn object(arguments: &str) -> Option<Value> {
    serde_json::from_str(if arguments.trim().is_empty() { "{}" } else { arguments }).ok().map(Value::Object)
}

/// Arguments that are not an object are wrapped in one that no tool will take.
pub(crate) fn object_or_wrapped(arguments: &str) -> Value {
    object(arguments).unwrap_or_else(|| json!({"INVALID_JSON": arguments}))
}

impl Reasoning {
    pub(crate) fn most_tokens(&self) -> Option<usize> {
        self.budget.or(match self.effort {
            Some(Effort::Minimal) => Some(256),
            Some(Effort::Low) => Some(1024),
            Some(Effort::Medium) => Some(8192),
            Some(Effort::High) | None => None,
        })
    }
}

impl From<Vec<Message>> for Chat {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl Chat {
    /// The tools that the model is told of.
    pub(crate) fn offered(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    pub(crate) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        ensure(!self.messages.is_empty(), "messages", "is empty")?;
        ensure(self.tools.len() <= MAX_TOOLS, "tools", format_args!("takes at most {MAX_TOOLS}"))?;
        let mut names = HashSet::new();
        for (index, Tool { name, .. }) in self.tools.iter().enumerate() {
            let plain = name.chars().all(|letter| letter.is_alphanumeric() || "_-.:/".contains(letter));
            ensure(
                plain && (1..=MAX_NAME_BYTES).contains(&name.len()) && names.insert(name),
                &format!("tools[{index}]"),
                format_args!("needs a name of its own, of up to {MAX_NAME_BYTES} letters, digits and _-.:/"),
            )?;
        }
        match &self.tool_choice {
            ToolChoice::Named(name) => {
                ensure(names.contains(name), "tool_choice", "names no tool in `tools`")
            }
            ToolChoice::Required => ensure(!names.is_empty(), "tool_choice", "needs `tools`"),
            ToolChoice::Auto | ToolChoice::None => Ok(()),
        }
    }
}
