//! The text side of a Hugging Face folder.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{Description, OpenError};
use crate::SamplingOptions;

type Object = Map<String, Value>;

pub fn describe(folder: &Path) -> Result<Description, OpenError> {
    let path = folder.join("tokenizer.json");
    let problem = "there is no such file, and a model's folder needs it";
    let mut tokenizer = read_json(&path)?.ok_or_else(|| unreadable(&path, problem))?;
    let optional = |name: &str| read_json(&folder.join(name)).map(Option::unwrap_or_default);
    let settings = optional("tokenizer_config.json")?;
    add_tokens(&mut tokenizer, &settings);

    let named_tokens = (optional("special_tokens_map.json")?.iter().chain(&settings))
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| {
            Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into()))
        })
        .collect();

    let (config, generation) = (optional("config.json")?, optional("generation_config.json")?);
    let text_config = config.get("text_config").and_then(Value::as_object);
    let stop_tokens = [Some(&config), text_config, Some(&generation)]
        .into_iter()
        .filter_map(|config| config?.get("eos_token_id"))
        .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
        .filter_map(|id| id.as_u64()?.try_into().ok())
        .collect();

    let template = read(&folder.join("chat_template.jinja"))?.or_else(|| template(&settings));
    Ok(Description {
        tokenizer: tokenizer.into(),
        always_leading_space: false,
        template,
        named_tokens,
        stop_tokens,
        sampling: sampling(&generation),
    })
}

fn sampling(generation: &Object) -> SamplingOptions {
    let number = |name: &str| Some(generation.get(name)?.as_f64()? as f32);
    let greedy = generation.get("do_sample") == Some(&Value::Bool(false));
    SamplingOptions {
        temperature: if greedy { Some(0.0) } else { number("temperature") },
        top_k: number("top_k").map(|count| count as u32),
        top_p: number("top_p"),
        min_p: number("min_p"),
        ..SamplingOptions::default()
    }
}

/// The settings hold one template, or a list of named ones.
fn template(settings: &Object) -> Option<String> {
    let template = match settings.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        template => template,
    };
    template.as_str().map(String::from)
}

/// The settings may add tokens that `tokenizer.json` lacks, and have the last word on their flags.
fn add_tokens(tokenizer: &mut Object, settings: &Object) {
    let listed = settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let by_id: BTreeMap<u32, &Object> =
        listed.filter_map(|(id, token)| Some((id.parse().ok()?, token.as_object()?))).collect();
    let Value::Array(added) = tokenizer.entry("added_tokens").or_insert(json!([])) else { return };
    for (id, fields) in by_id {
        let mut token = json!({
            "id": id, "special": false, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false
        });
        fields.iter().for_each(|(name, value)| token[name] = value.clone());
        added.push(token);
    }
}

/// `None` if there is no such file.
fn read(path: &Path) -> Result<Option<String>, OpenError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').into())),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(unreadable(path, cause)),
    }
}

fn read_json(path: &Path) -> Result<Option<Object>, OpenError> {
    let object = read(path)?.map(|text| serde_json::from_str(&text)).transpose();
    object.map_err(|cause| unreadable(path, format!("it is not a JSON object: {cause}")))
}

fn unreadable(path: &Path, problem: impl ToString) -> OpenError {
    OpenError::File { path: path.into(), problem: problem.to_string() }
}
