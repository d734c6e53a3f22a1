//! One call in Qwen's XML style, read from after `<function=` and given as JSON.

use serde_json::Value;

use super::{Progress, listing, types};
use crate::Tool;

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
/// The newline is not part of the value, and may be missing.
pub const PARAMETER_END: &str = "\n</parameter>";

#[derive(Clone, Default)]
pub struct XmlCall {
    place: Place,
    held: String,
    /// Its index among the tools.
    tool: Option<usize>,
    has_arguments: bool,
}

#[derive(Clone, Default)]
enum Place {
    #[default]
    Name,
    Body,
    Key,
    Value {
        /// Those that the schema allows. A value that can only be a string is streamed.
        types: Vec<String>,
        started: bool,
    },
}

impl XmlCall {
    pub(super) fn push(&mut self, letter: char, tools: &[Tool]) -> Progress {
        let mut progress = Progress::default();
        match &mut self.place {
            Place::Name if letter == '>' && !self.held.is_empty() => {
                self.tool = tools.iter().position(|tool| tool.name == self.held);
                (progress.name, progress.arguments) = (Some(self.leave(Place::Body)), "{".into());
            }
            Place::Name if letter.is_whitespace() || "<>".contains(letter) => progress.ended = true,
            Place::Key if letter == '>' => {
                let root = self.tool.and_then(|tool| tools[tool].parameters.as_ref());
                let schema = root.and_then(|root| listing(root).get("properties")?.get(&self.held));
                let types = root.zip(schema).map(|(root, schema)| types(root, schema)).unwrap_or_default();
                let comma = if std::mem::replace(&mut self.has_arguments, true) { ", " } else { "" };
                let quote = if types == ["string"] { "\"" } else { "" };
                let key = Value::from(self.leave(Place::Value { types, started: false }));
                progress.arguments = format!("{comma}{key}: {quote}");
            }
            Place::Name | Place::Key => self.held.push(letter),
            Place::Body => {
                self.held.push(letter);
                if self.held.ends_with(PARAMETER) {
                    self.leave(Place::Key);
                } else if self.held.ends_with(FUNCTION_END) || self.held.ends_with(super::TAG_END) {
                    (progress.arguments, progress.ended) = ("}".into(), true);
                }
            }
            Place::Value { types, started } => {
                if std::mem::replace(started, true) || letter != '\n' {
                    self.held.push(letter);
                }
                let ends = [PARAMETER_END, &PARAMETER_END[1..]];
                let streamed = *types == ["string"];
                if let Some(value) = ends.iter().find_map(|end| self.held.strip_suffix(end)) {
                    progress.arguments =
                        if streamed { escaped(value) + "\"" } else { typed(value, types).to_string() };
                    self.leave(Place::Body);
                } else if streamed {
                    let may_end = |&at: &usize| ends.iter().any(|end| end.starts_with(&self.held[at..]));
                    let sure = self.held.char_indices().map(|(at, _)| at).find(may_end);
                    progress.arguments = escaped(self.held.drain(..sure.unwrap_or(self.held.len())).as_str());
                }
            }
        }
        progress
    }

    /// Moves on, and gives what was read here.
    fn leave(&mut self, next: Place) -> String {
        self.place = next;
        std::mem::take(&mut self.held)
    }
}

/// As the inside of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// The value that `text` spells in JSON or Python, unless the schema would rather have it as a string.
fn typed(text: &str, types: &[String]) -> Value {
    let value = match text.trim() {
        "True" => Ok(true.into()),
        "False" => Ok(false.into()),
        "None" => Ok(Value::Null),
        json => serde_json::from_str(json),
    };
    let allows = |name: &str| types.iter().any(|allowed| allowed == name);
    let fits = |value: &Value| match value {
        Value::String(_) => false,
        _ if !allows("string") => true,
        Value::Number(number) => allows("number") || allows("integer") && !number.is_f64(),
        _ => allows(super::schema::type_name(value)),
    };
    value.ok().filter(fits).unwrap_or_else(|| text.into())
}
