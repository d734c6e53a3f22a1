//! Renders a chat template as transformers does.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::{Map, Value as Json};

use super::tojson::tojson;

const NAME: &str = "chat template";
/// A unit is one instruction or 64 bytes of text, so this ends a template that runs away.
const FUEL: u64 = 20_000_000;

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str, named_tokens: BTreeMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(FUEL));
        // Debug information would put the messages into errors.
        environment.set_debug(false);
        environment.add_filter("tojson", tojson);
        // Templates ask this of `tools`, and Python's `None` is not iterable.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, token) in named_tokens {
            environment.add_global(name, token);
        }
        environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
        Ok(Self(environment))
    }

    /// The conversation, and with `generate` the start of the assistant's next message.
    pub fn render(
        &self,
        messages: &[Json],
        tools: &Json,
        generate: bool,
        variables: &Map<String, Json>,
    ) -> Result<String, Error> {
        let given = [
            ("messages", Serde(messages).into()),
            ("tools", Serde(tools).into()),
            ("add_generation_prompt", generate.into()),
            ("documents", Value::from(())),
        ];
        let variables = variables.iter().map(|(name, value)| (name.as_str(), Serde(value).into()));
        self.0
            .get_template(NAME)?
            .render(Value::from(BTreeMap::from_iter(given.into_iter().chain(variables))))
    }
}

/// `{% generation %}` marks the assistant's text for training, and renders its body as it is.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split_inclusive("%}").map(|part| {
        let Some((text, tag)) = part.rsplit_once("{%") else { return part.into() };
        match tag.trim_matches(|letter: char| letter.is_whitespace() || "-+%}".contains(letter)) {
            "generation" | "endgeneration" => format!("{text}{{%{}", tag.replace("generation", "with")),
            _ => part.into(),
        }
    });
    tags.collect()
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))
}
