//! What a tool's schema says of its parameters.

use serde_json::{Map, Value};

/// The parts of a schema that are looked at, which ends a cycle of references.
const MAX_PARTS: usize = 256;

fn target<'a>(root: &'a Map<String, Value>, reference: Option<&Value>) -> Option<&'a Value> {
    let path = reference?.as_str()?.strip_prefix("#/")?;
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    root.get(first)?.pointer(rest)
}

/// What a `$ref` in `schema` points to, or else `schema`.
pub fn resolve<'a>(root: &'a Map<String, Value>, schema: &'a Value) -> &'a Value {
    target(root, schema.get("$ref")).unwrap_or(schema)
}

/// The part of a tool's schema that lists its parameters, which the root may only refer to.
pub fn listing(root: &Map<String, Value>) -> &Map<String, Value> {
    let parts = std::iter::successors(Some(root), |part| {
        target(root, part.get("$ref").filter(|_| !part.contains_key("properties")))?.as_object()
    });
    parts.take(MAX_PARTS).last().unwrap_or(root)
}

/// The JSON types that `schema` names, in order. With none, any value will do.
pub fn types(root: &Map<String, Value>, schema: &Value) -> Vec<String> {
    let (mut types, mut parts) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_PARTS {
        let Some(part) = parts.pop().map(|part| resolve(root, part)) else { break };
        let listed = |key| part.get(key).and_then(Value::as_array).into_iter().flatten().take(MAX_PARTS);
        if let Some(named) = part.get("type") {
            types.extend(listed("type").chain([named]).filter_map(Value::as_str));
        } else {
            types.extend(listed("enum").chain(part.get("const")).map(type_name));
            parts.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed));
            parts.extend(part.get("$ref").map(|_| part));
        }
    }
    types.sort_unstable();
    types.dedup();
    types.into_iter().map(String::from).collect()
}

pub fn type_name<'a>(value: &Value) -> &'a str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
