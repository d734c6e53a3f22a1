//! One call that is a JSON object, read from after its first brace.

use serde_json::{Map, Value};

use super::Progress;

/// Models mix these up, whichever their template shows.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Default)]
pub struct JsonCall {
    /// The object so far, until the call is known.
    members: String,
    /// Brackets that are open inside the object.
    depth: usize,
    in_string: bool,
    escaped: bool,
    arguments: Arguments,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Arguments {
    #[default]
    Ahead,
    Streaming,
    Given,
}

impl JsonCall {
    pub(super) fn push(&mut self, letter: char) -> Progress {
        let mut progress = Progress::default();
        match letter {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => (),
            '{' | '[' => {
                self.depth += 1;
                if letter == '{' && self.depth == 1 && self.arguments == Arguments::Ahead {
                    progress.name = self.name_before_arguments();
                    self.arguments =
                        if progress.name.is_some() { Arguments::Streaming } else { Arguments::Ahead };
                }
            }
            '}' | ']' if self.depth > 0 => self.depth -= 1,
            '}' | '<' if self.arguments == Arguments::Ahead => {
                return Progress { ended: true, ..self.whole().unwrap_or_default() };
            }
            '}' | '<' => return Progress { ended: true, ..progress },
            _ => (),
        }
        match self.arguments {
            Arguments::Ahead => self.members.push(letter),
            Arguments::Streaming => {
                progress.arguments.push(letter);
                if self.depth == 0 {
                    self.arguments = Arguments::Given;
                }
            }
            Arguments::Given => (),
        }
        progress
    }

    /// The object, if it ended here with `rest`.
    fn object(&self, rest: &str) -> Option<Map<String, Value>> {
        serde_json::from_str(&format!("{{{}{rest}}}", self.members)).ok()
    }

    fn name_before_arguments(&self) -> Option<String> {
        let object = self.object("null")?;
        let name = object.get("name")?.as_str()?;
        ARGUMENT_KEYS.contains(&object.keys().next_back()?.as_str()).then(|| name.into())
    }

    /// A call that could not be streamed: its arguments came before its name, in a string, or not at all.
    fn whole(&self) -> Option<Progress> {
        let object = self.object("")?;
        let arguments = match ARGUMENT_KEYS.iter().find_map(|&key| object.get(key)) {
            None | Some(Value::Null) => "{}".into(),
            Some(Value::String(json)) => json.clone(),
            Some(arguments) => arguments.to_string(),
        };
        Some(Progress { name: Some(object.get("name")?.as_str()?.into()), arguments, ended: true })
    }
}
