//! The keys and values at the head of a GGUF file.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// Integers of every width are widened, and so are floats.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    Array(Vec<Value>),
}

impl Value {
    pub fn size(&self) -> Option<usize> {
        if let Self::Integer(value) = self { usize::try_from(*value).ok() } else { None }
    }

    pub fn float(&self) -> Option<f32> {
        match self {
            Self::Float(value) => Some(*value as f32),
            Self::Integer(value) => Some(*value as f32),
            _ => None,
        }
    }

    pub fn bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(*value) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(value) = self { Some(value) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(pub BTreeMap<String, Value>);

impl Metadata {
    /// The value of `key` as `read` takes it, such as [`Value::size`]. A value of another type is an error.
    pub fn get<'a, T>(&'a self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = || Error::Invalid(format!("the key {key} has a value of the wrong type"));
        self.0.get(key).map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    pub fn require<'a, T>(&'a self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
        self.get(key, read)?.ok_or_else(|| Error::Invalid(format!("the key {key} is missing")))
    }

    /// The elements of an array, each as `read` takes it.
    pub fn list<'a, T>(&'a self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        self.get(
            key,
            |value| if let Value::Array(items) = value { items.iter().map(&read).collect() } else { None },
        )
    }
}
