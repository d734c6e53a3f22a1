//! Reads a JSON object field by field, so that every error names its parameter.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::listener::without_mark;
use crate::Error;

pub struct Fields {
    /// Where the object is in the request, such as `messages[2].`.
    prefix: String,
    unread: Map<String, Value>,
}

impl Fields {
    pub fn of_body(body: &[u8]) -> Result<Self, Error> {
        let unread = serde_json::from_slice(without_mark(body))
            .map_err(|cause| Error::invalid("body", format!("is not a JSON object: {cause}")))?;
        Ok(Self { prefix: String::new(), unread })
    }

    /// The object `value`, found at `name` in this one.
    pub fn nested(&self, name: &str, value: Value) -> Result<Self, Error> {
        let Value::Object(unread) = value else { return Err(self.invalid(name, "must be an object")) };
        Ok(Self { prefix: format!("{}{name}.", self.prefix), unread })
    }

    pub fn invalid(&self, name: &str, problem: impl ToString) -> Error {
        Error::invalid(format!("{}{name}", self.prefix), problem)
    }

    /// A null counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let value = self.unread.shift_remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.invalid(name, cause))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, Error> {
        self.take(name)?.map(|value| self.nested(name, value)).transpose()
    }

    pub fn require_object(&mut self, name: &str) -> Result<Self, Error> {
        self.object(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    /// A list of objects, which is empty if it is absent.
    pub fn objects(&mut self, name: &str) -> Result<Vec<Self>, Error> {
        let items = self.take::<Vec<Value>>(name)?.unwrap_or_default().into_iter().enumerate();
        items.map(|(index, item)| self.nested(&format!("{name}[{index}]"), item)).collect()
    }

    /// A list of parts with a `type`. A string is one part of text.
    pub fn parts(&mut self, name: &str) -> Result<Vec<Self>, Error> {
        match self.unread.get_mut(name) {
            Some(text @ Value::String(_)) => {
                let part = Map::from_iter([("type".into(), "text".into()), ("text".into(), text.take())]);
                *text = vec![part].into();
            }
            None | Some(Value::Null | Value::Array(_)) => (),
            Some(_) => return Err(self.invalid(name, "must be a string or a list")),
        }
        self.objects(name)
    }

    /// A string, or parts of text that are joined by newlines.
    pub fn text(&mut self, name: &str) -> Result<String, Error> {
        let texts = self.parts(name)?.into_iter().map(|mut part| match part.kind()?.as_str() {
            "text" => part.require::<String>("text"),
            kind => Err(part.unsupported(kind, "text")),
        });
        Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.unread.get(name).is_some_and(|value| !value.is_null())
    }

    pub fn kind(&mut self) -> Result<String, Error> {
        self.require("type")
    }

    pub fn unsupported(&self, kind: &str, supported: &str) -> Error {
        self.invalid("type", format!("{kind:?} is not supported (supported: {supported})"))
    }

    /// Refuses the first field that was not taken, unless it is null, empty or `harmless`.
    pub fn finish(self, harmless: impl Fn(&str, &Value) -> bool) -> Result<(), Error> {
        let is_empty = |value: &Value| match value {
            Value::Null => true,
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            Value::Bool(_) | Value::Number(_) => false,
        };
        match self.unread.iter().find(|(name, value)| !is_empty(value) && !harmless(name, value)) {
            Some((name, _)) => Err(self.invalid(name, "is not supported; leave it out")),
            None => Ok(()),
        }
    }
}
