//! What a chat template can show, found by trying it on small conversations.

use serde_json::{Map, Value, json};

use super::template::Template;
use super::vocabulary::Vocabulary;
use crate::calls::{FORMATS, Format, HERMES, Parser};
use crate::chat::object;
use crate::thought::{CLOSE, OPEN};
use crate::{Tool, join};

const TOOL: &str = "probe_tool";
const RESULT: &str = "probe result";

pub struct Dialect {
    /// `None` if the template's way of writing calls is not known here.
    pub format: Option<&'static Format>,
    pub shows_tools: bool,
    pub shows_calls: bool,
    pub shows_results: bool,
    pub shows_system: bool,
    /// One that is not the first message.
    pub shows_later_system: bool,
    /// The tokens that open and close reasoning.
    pub thought_tags: Option<(u32, u32)>,
    /// The control token that each message starts with.
    pub turn_start: Option<u32>,
}

impl Dialect {
    pub fn new(source: &str, template: &Template, vocabulary: &Vocabulary) -> Self {
        let render = |messages: &[&Value], tools: &Value, generate| {
            let messages = Vec::from_iter(messages.iter().copied().cloned());
            template.render(&messages, tools, generate, &Map::new()).unwrap_or_default()
        };
        let [user, assistant] = ["user", "assistant"].map(|role| json!({"role": role, "content": "a"}));
        let system = json!({"role": "system", "content": RESULT});
        let function = json!({"name": TOOL, "arguments": {"key": 1}});
        let calls = json!([{"id": "123456789", "type": "function", "function": function}]);
        let call = json!({"role": "assistant", "content": "", "tool_calls": calls});
        let result = json!({"role": "tool", "content": RESULT, "tool_call_id": "123456789"});
        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": TOOL, "description": "a", "parameters": parameters});
        let (tools, none) = (json!([{"type": "function", "function": function}]), Value::Null);

        let (asked, called) = (render(&[&user], &none, true), render(&[&user, &call], &none, false));
        let turn = &called[called.floor_char_boundary(shared(asked.as_bytes(), called.as_bytes()))..];
        let shows_tools = render(&[&user], &tools, true).contains(TOOL);
        let shows_calls = called.contains(TOOL);
        let format = if shows_calls {
            FORMATS.into_iter().find(|format| reads(format, turn))
        } else if shows_tools {
            FORMATS.into_iter().find(|format| source.contains(format.markers[0]))
        } else {
            Some(&HERMES)
        };

        // A third message adds one more of each control token that frames a message.
        let tokens =
            |messages: &[&Value]| vocabulary.encode(&render(messages, &none, false)).unwrap_or_default();
        let (two, three) = (tokens(&[&user, &assistant]), tokens(&[&user, &assistant, &user]));
        let count = |tokens: &[u32], token| tokens.iter().filter(|&&each| each == token).count();
        let mut added = three.iter().filter(|&&token| count(&three, token) > count(&two, token));
        Self {
            format,
            shows_tools,
            shows_calls,
            // A template that knows nothing of tools may print any role, which its model has never seen.
            shows_results: (shows_tools || shows_calls)
                && render(&[&user, &call, &result], &tools, true).contains(RESULT),
            shows_system: render(&[&system, &user], &none, true).contains(RESULT),
            shows_later_system: render(&[&user, &assistant, &system, &user], &none, true).contains(RESULT),
            thought_tags: vocabulary
                .id(OPEN)
                .zip(vocabulary.id(CLOSE))
                .filter(|_| source.contains(CLOSE) || source.contains(OPEN)),
            turn_start: added.find(|&&token| vocabulary.is_control(token)).copied(),
        }
    }
}

/// The length of what both start with.
fn shared(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}

/// Whether `turn` is the probe's call in this format.
fn reads(format: &'static Format, turn: &str) -> bool {
    let tool = Tool { name: TOOL.into(), description: None, parameters: None, strict: false };
    let mut pieces = Vec::new();
    Parser::new(format, &[tool], true).read(turn, true, &mut pieces);
    let call = join(pieces).calls.pop();
    call.is_some_and(|call| call.name == TOOL && object(&call.arguments) == Some(json!({"key": 1})))
}
