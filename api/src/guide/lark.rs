//! Writes the grammar of an answer that must follow a schema or call tools, in llguidance's dialect of Lark.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::calls::{Body, FUNCTION, FUNCTION_END, Format, PARAMETER, PARAMETER_END, listing, resolve, types};
use crate::error::ensure;
use crate::{Chat, Error, Tool, ToolChoice};

/// Of the response's schema, and of all the tools' together.
const MAX_BYTES: usize = 256 << 10;
const TERMINALS: &str = r"
SPACE: /[ \n]{1,2}/
TEXT: /(?s:.*)/
";
/// What a string in XML is not held to, as it is not written in JSON.
const STRING_KEYWORDS: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];
/// What a list of parameters in XML cannot express.
const COMBINATIONS: [&str; 5] = ["allOf", "anyOf", "oneOf", "not", "$ref"];

/// `None` if the answer is free.
pub fn lark(schema: Option<&Value>, calls: Option<(&Chat, &Format)>) -> Result<Option<String>, Error> {
    ensure(schema.is_none_or(Value::is_object), "response_format", "the schema must be an object")?;
    let json = schema.and_then(Value::as_object).map(|schema| json(schema.clone(), true));
    check_size(json.as_deref().unwrap_or_default(), "response_format")?;
    let Some((chat, format)) = calls else {
        return Ok(json.map(|json| format!("start: SPACE? {json}{TERMINALS}")));
    };
    let (marker, opening) = format.open.split_at(format.markers[0].len().min(format.open.len()));
    let called = format!("SPACE? {} calls", literal(marker));
    let start = match json {
        _ if chat.must_call() => called,
        Some(json) => format!("{called} | SPACE? {json}"),
        None if !chat.tools.iter().any(|tool| tool.strict) => return Ok(None),
        None => text_or_calls(format),
    };

    let named = if let ToolChoice::Named(name) = &chat.tool_choice { Some(name) } else { None };
    let mut call = String::new();
    for tool in chat.tools.iter().filter(|tool| named.is_none_or(|name| *name == tool.name)) {
        call += if call.is_empty() { "" } else { "\n | " };
        call += &self::call(tool, &format.body)?;
        check_size(&call, "tools")?;
    }
    let between = format.between.filter(|_| !chat.single_call && named.is_none());
    let more = between.map(|between| format!("({} call)*", literal(between))).unwrap_or_default();
    let (opening, close, end) = (literal(opening), literal(format.close), literal(PARAMETER_END));
    Ok(Some(format!(
        "start: {start}\ncalls: {opening} call {more} {close}\ncall: {call}\nraw[lazy]: TEXT {end}{TERMINALS}"
    )))
}

/// Free text, but whatever the parser would take for a call is one that fits.
fn text_or_calls(format: &Format) -> String {
    let markers = format.markers.iter().filter(|&&marker| marker != FUNCTION);
    let markers = Vec::from_iter(markers.map(|marker| literal(marker))).join(" | ");
    let free = match format.body {
        _ if format.open.is_empty() => {
            let words = r"(/\s*[^\s{]/ TEXT)";
            return format!("FREE | SPACE? {markers}? calls\nFREE: {words} & ~(TEXT {markers} TEXT)");
        }
        Body::Xml => format!("TEXT & ~(TEXT {} TEXT)", literal(FUNCTION)),
        Body::Json(_) => "TEXT".into(),
    };
    format!("FREE | head calls\nhead[lazy]: FREE ({markers})\nFREE: {free}")
}

fn check_size(rule: &str, parameter: &str) -> Result<(), Error> {
    ensure(
        rule.len() <= MAX_BYTES,
        parameter,
        format_args!("at most {} KiB of schemas can be enforced", MAX_BYTES >> 10),
    )
}

fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

/// JSON with the spaces that templates write. Free white space would let a model run on for ever.
fn json(mut schema: Map<String, Value>, strict: bool) -> String {
    let options = json!({
        "item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false, "lenient": !strict,
    });
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::from(schema))
}

fn call(tool: &Tool, body: &Body) -> Result<String, Error> {
    let mut root =
        tool.parameters.clone().unwrap_or_else(|| Map::from_iter([("properties".into(), json!({}))]));
    let Body::Json(key) = body else { return xml_call(tool, &root) };
    root.entry("type").or_insert("object".into());
    if root.contains_key("properties") {
        root.entry("additionalProperties").or_insert(false.into());
    }
    let head = literal(&format!(r#"{{"name": "{}", "{key}": "#, tool.name));
    Ok(format!(r#"{head} {} "}}""#, json(root, tool.strict)))
}

fn xml_call(tool: &Tool, root: &Map<String, Value>) -> Result<String, Error> {
    let mut rule = literal(&format!("{FUNCTION}{}>\n", tool.name));
    let listing = listing(root);
    // A strict tool's are refused even beside a list, since they would narrow it.
    if let Some(keyword) = COMBINATIONS.iter().find(|&&keyword| listing.contains_key(keyword))
        && (tool.strict || !listing.contains_key("properties"))
    {
        return Err(cannot_hold(tool, keyword));
    }
    let required = listing.get("required").and_then(Value::as_array).into_iter().flatten();
    let required: HashSet<_> = required.filter_map(Value::as_str).collect();
    for (name, schema) in listing.get("properties").and_then(Value::as_object).into_iter().flatten() {
        let optional = if required.contains(name.as_str()) { "" } else { "?" };
        let (head, value) = (literal(&format!("{PARAMETER}{name}>\n")), xml_value(tool, root, schema)?);
        rule += &format!(r#" ({head} {value} "\n"){optional}"#);
        // Each parameter repeats the definitions, so a small schema can make a large rule.
        check_size(&rule, "tools")?;
    }
    Ok(format!("{rule} {}", literal(FUNCTION_END)))
}

/// A parameter's value and its closing tag.
fn xml_value(tool: &Tool, root: &Map<String, Value>, schema: &Value) -> Result<String, Error> {
    let types = types(root, schema);
    if !types.is_empty() && !types.iter().any(|name| name == "string") {
        let definitions = root.iter().filter(|(key, _)| ["$defs", "definitions"].contains(&key.as_str()));
        let members = schema.as_object().into_iter().flatten().chain(definitions);
        let whole = members.map(|(key, value)| (key.clone(), value.clone())).collect();
        return Ok(format!("{} {}", json(whole, tool.strict), literal(PARAMETER_END)));
    }
    let schema = resolve(root, schema);
    let listed =
        schema.get("enum").and_then(Value::as_array).into_iter().flatten().chain(schema.get("const"));
    let spelled = listed.map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
    let choices = Vec::from_iter(spelled.map(|text| literal(&(text + PARAMETER_END))));
    if !choices.is_empty() {
        return Ok(format!("({})", choices.join(" | ")));
    }
    let parts = schema.get("anyOf").and_then(Value::as_array).into_iter().flatten().chain([schema]);
    let keywords = parts.filter_map(|part| resolve(root, part).as_object()).flat_map(Map::keys);
    match keywords
        .filter(|_| tool.strict)
        .find(|key| *key == "enum" || STRING_KEYWORDS.contains(&key.as_str()))
    {
        Some(keyword) => Err(cannot_hold(tool, keyword)),
        None => Ok("raw".into()),
    }
}

fn cannot_hold(tool: &Tool, keyword: &str) -> Error {
    Error::invalid("tools", format!("this model's calls cannot be held to the `{keyword}` in {}", tool.name))
}
