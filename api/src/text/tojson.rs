//! The `tojson` of transformers, which is Python's `json.dumps` with non-ASCII text left as it is.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::vocabulary::BREAK;

const MAX_INDENT: usize = 64;
/// An indent can make a deep value many times longer than it was in the request.
const MAX_BYTES: usize = 64 << 20;

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
    most: usize,
}

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidOperation, format!("tojson: {problem}"));
    let mut json = serde_json::to_value(value).map_err(|cause| invalid(cause.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent: Option<usize> = options.get("indent")?;
    if indent > Some(MAX_INDENT) {
        return Err(invalid(format!("an indent is at most {MAX_INDENT}")));
    }
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("separators must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let mut text = String::new();
    Layout { indent, comma, colon, most: MAX_BYTES }.write(&mut text, &json, 0);
    if text.len() > MAX_BYTES {
        return Err(invalid(format!("the text is longer than {} MiB", MAX_BYTES >> 20)));
    }
    Ok(if ensure_ascii { escaped(&text) } else { text })
}

/// With Python's default layout.
pub fn dumps(json: &Json) -> String {
    let mut text = String::new();
    Layout { indent: None, comma: ", ".into(), colon: ": ".into(), most: usize::MAX }
        .write(&mut text, json, 0);
    text
}

impl Layout {
    /// Stops soon after the text has grown past `most` bytes.
    fn write(&self, text: &mut String, json: &Json, depth: usize) {
        match json {
            Json::Array(items) if !items.is_empty() => {
                self.list(text, ['[', ']'], items.iter().map(|item| (None, item)), depth);
            }
            Json::Object(fields) if !fields.is_empty() => {
                self.list(text, ['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)), depth);
            }
            Json::Number(number) if number.is_f64() => {
                *text += &python_float(number.as_f64().unwrap_or_default())
            }
            _ => *text += &json.to_string(),
        }
    }

    fn list<'a>(
        &self,
        text: &mut String,
        [open, close]: [char; 2],
        items: impl Iterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
    ) {
        let line = |depth| self.indent.map_or_default(|width| format!("\n{}", " ".repeat(width * depth)));
        let inner = line(depth + 1);
        text.push(open);
        for (index, (key, item)) in items.enumerate() {
            if text.len() > self.most {
                return;
            }
            text.extend([if index == 0 { "" } else { &self.comma }, &inner]);
            if let Some(key) = key {
                text.extend([Json::from(key.as_str()).to_string().as_str(), &self.colon]);
            }
            self.write(text, item, depth + 1);
        }
        *text += &line(depth);
        text.push(close);
    }
}

/// Python turns to an exponent where Rust's `Debug` does, but writes it with a sign and two digits.
fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn escaped(text: &str) -> String {
    let unit = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    // A break is for the tokenizer to delete.
    Vec::from_iter(text.split(BREAK).map(|part| part.encode_utf16().map(unit).collect::<String>()))
        .join(BREAK)
}
