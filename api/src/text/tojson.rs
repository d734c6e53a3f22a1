//! The `tojson` of transformers, which is Python's `json.dumps` with non-ASCII text left as it is.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::vocabulary::BREAK;

const MAX_INDENT: usize = 64;

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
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
    let text = Layout { indent, comma, colon }.write(&json, 0);
    Ok(if ensure_ascii { escaped(&text) } else { text })
}

/// With Python's default layout.
pub fn dumps(json: &Json) -> String {
    Layout { indent: None, comma: ", ".into(), colon: ": ".into() }.write(json, 0)
}

impl Layout {
    fn write(&self, json: &Json, depth: usize) -> String {
        let inner = |json| self.write(json, depth + 1);
        let field =
            |(key, json): (&String, _)| format!("{}{}{}", Json::from(key.as_str()), self.colon, inner(json));
        let (open, items, close): (_, Vec<String>, _) = match json {
            Json::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
            Json::Object(fields) if !fields.is_empty() => ('{', fields.iter().map(field).collect(), '}'),
            Json::Number(number) if number.is_f64() => {
                return python_float(number.as_f64().unwrap_or_default());
            }
            _ => return json.to_string(),
        };
        let line =
            |depth| self.indent.map_or_else(String::new, |width| format!("\n{}", " ".repeat(width * depth)));
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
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
