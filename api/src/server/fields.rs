//! Reads a JSON object field by field, so that every error names its parameter.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

pub struct Fields {
    /// Where the object is in the request, such as `messages[2].`.
    prefix: String,
    unread: Map<String, Value>,
}

impl Fields {
    pub fn of_body(body: &[u8]) -> Result<Self, Error> {
        let unread = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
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
