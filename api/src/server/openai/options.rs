//! The parameters that both endpoints take, and those that neither does.

use std::collections::BTreeMap;

use serde_json::{Number, Value, json};

use super::{Endpoint, Fields};
use crate::error::ensure;
use crate::generate::Prepared;
use crate::{Error, Request, SamplingOptions, Text};

/// Prompts times `n`.
pub const MAX_CHOICES: usize = 128;

pub struct Options<E> {
    pub prompts: Vec<(E, Prepared)>,
    /// Choices for each prompt.
    pub n: usize,
    pub logprobs: bool,
    pub stream: bool,
    pub include_usage: bool,
}

impl<E: Endpoint> Options<E> {
    pub fn read(body: &[u8], text: &Text) -> Result<Self, Error> {
        let mut fields = Fields::of_body(body)?;
        let requests = E::read(&mut fields, text)?;
        let n: usize = fields.take("n")?.unwrap_or(1);
        let problem = format_args!("must be 1 or more, and give at most {MAX_CHOICES} choices in all");
        ensure((1..=MAX_CHOICES).contains(&n.saturating_mul(requests.len())), "n", problem)?;
        let sampling = SamplingOptions {
            temperature: fields.take("temperature")?,
            top_k: top_k(&mut fields)?,
            top_p: fields.take("top_p")?,
            min_p: fields.take("min_p")?,
            seed: seed(&mut fields)?,
            frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(0.0),
            presence_penalty: fields.take("presence_penalty")?.unwrap_or(0.0),
            logit_bias: fields.take::<BTreeMap<u32, f32>>("logit_bias")?.into_iter().flatten().collect(),
        };
        let max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
        let (stop, schema) = (stop(&mut fields)?, schema(&mut fields)?);
        let stream = fields.take("stream")?.unwrap_or(false);
        let include_usage = match fields.object("stream_options")? {
            Some(mut options) => options.take("include_usage")?.unwrap_or(false),
            None => false,
        };
        fields.finish(changes_nothing)?;

        let logprobs = requests.iter().any(|(_, request)| request.logprobs.is_some());
        let prepare = |(mut choice, request): (E, Request)| {
            let (sampling, stop, schema) = (sampling.clone(), stop.clone(), schema.clone());
            let max_tokens = max_tokens.or(request.max_tokens);
            let prepared = Prepared::new(text, Request { sampling, stop, max_tokens, schema, ..request })?;
            choice.begin(text, prepared.tokens());
            Ok((choice, prepared))
        };
        let prompts = requests.into_iter().map(prepare).collect::<Result<_, Error>>()?;
        Ok(Self { prompts, n, logprobs, stream, include_usage })
    }
}

fn schema(fields: &mut Fields) -> Result<Option<Value>, Error> {
    let Some(mut format) = fields.object("response_format")? else { return Ok(None) };
    let schema = match format.kind()?.as_str() {
        "text" => None,
        "json_object" => Some(format.take("schema")?.unwrap_or_else(|| json!({"type": "object"}))),
        "json_schema" => Some(format.require_object("json_schema")?.require("schema")?),
        kind => return Err(format.unsupported(kind, "text, json_object, json_schema")),
    };
    format.finish(|name, _| ["name", "strict"].contains(&name)).map(|()| schema)
}

fn top_k(fields: &mut Fields) -> Result<Option<u32>, Error> {
    match fields.take::<i64>("top_k")? {
        None => Ok(None),
        Some(-1) => Ok(Some(0)),
        Some(..0) => Err(fields.invalid("top_k", "must be a count, or 0 or -1 to keep every token")),
        Some(count) => Ok(Some(count.try_into().unwrap_or(u32::MAX))),
    }
}

fn seed(fields: &mut Fields) -> Result<Option<u64>, Error> {
    let Some(seed) = fields.take::<Number>("seed")?.filter(|seed| seed.as_i64() != Some(-1)) else {
        return Ok(None);
    };
    let seed = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
    seed.map(Some).ok_or_else(|| fields.invalid("seed", "must be an integer of at most 64 bits"))
}

fn stop(fields: &mut Fields) -> Result<Vec<String>, Error> {
    match fields.take("stop")? {
        None => Ok(Vec::new()),
        Some(Value::String(stop)) => Ok(vec![stop]),
        Some(stops) => serde_json::from_value(stops)
            .map_err(|_| fields.invalid("stop", "must be a string or a list of strings")),
    }
}

/// Whether the answer is the same with this parameter as without it.
fn changes_nothing(name: &str, value: &Value) -> bool {
    match name {
        "model"
        | "user"
        | "metadata"
        | "store"
        | "service_tier"
        | "safety_identifier"
        | "prompt_cache_key"
        | "prompt_cache_retention"
        | "parallel_tool_calls"
        | "prediction"
        | "cache_prompt"
        | "keep_alive" => true,
        "best_of" | "repetition_penalty" | "repeat_penalty" | "typical_p" => value.as_f64() == Some(1.0),
        "min_tokens" | "mirostat" => value.as_f64() == Some(0.0),
        "echo" | "ignore_eos" | "continue_final_message" => value == false,
        "add_generation_prompt" | "skip_special_tokens" => value == true,
        "tool_choice" | "function_call" => value == "none" || value == "auto",
        "modalities" => value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text")),
        _ => false,
    }
}
