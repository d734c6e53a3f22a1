//! The parameters that both endpoints take, and those that neither does.

use serde_json::{Number, Value};
use tandem_step::Sampling;

use super::{Endpoint, Fields};
use crate::{Error, Request};

pub struct Options<E> {
    pub endpoint: E,
    pub request: Request,
    pub stream: bool,
    pub include_usage: bool,
}

impl<E: Endpoint> Options<E> {
    pub fn read(body: &[u8]) -> Result<Self, Error> {
        let mut fields = Fields::of_body(body)?;
        let (endpoint, prompt) = E::read(&mut fields)?;
        let sampling = Sampling {
            temperature: fields.take("temperature")?.unwrap_or(1.0),
            top_k: top_k(&mut fields)?,
            top_p: fields.take("top_p")?.unwrap_or(1.0),
            min_p: fields.take("min_p")?.unwrap_or(0.0),
            seed: seed(&mut fields)?,
            logprobs: E::read_logprobs(&mut fields)?,
        };
        let max_tokens =
            fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?).or(E::DEFAULT_MAX_TOKENS);
        let request = Request { prompt, sampling, stop: stop(&mut fields)?, max_tokens };
        let stream = fields.take("stream")?.unwrap_or(false);
        let include_usage = match fields.take("stream_options")? {
            Some(options) => {
                fields.nested("stream_options", options)?.take("include_usage")?.unwrap_or(false)
            }
            None => false,
        };
        fields.finish(changes_nothing)?;
        Ok(Self { endpoint, request, stream, include_usage })
    }
}

fn top_k(fields: &mut Fields) -> Result<u32, Error> {
    match fields.take::<i64>("top_k")? {
        None | Some(-1) => Ok(0),
        Some(..0) => Err(fields.invalid("top_k", "must be a count, or 0 or -1 to keep every token")),
        Some(count) => Ok(count.try_into().unwrap_or(u32::MAX)),
    }
}

fn seed(fields: &mut Fields) -> Result<u64, Error> {
    let Some(seed) = fields.take::<Number>("seed")? else { return Ok(fastrand::u64(..)) };
    let seed = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
    seed.ok_or_else(|| fields.invalid("seed", "must be an integer of at most 64 bits"))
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
        "n" | "best_of" | "repetition_penalty" | "repeat_penalty" | "typical_p" => {
            value.as_f64() == Some(1.0)
        }
        "frequency_penalty" | "presence_penalty" | "min_tokens" | "mirostat" => value.as_f64() == Some(0.0),
        "echo" | "ignore_eos" | "continue_final_message" => value == false,
        "add_generation_prompt" | "skip_special_tokens" => value == true,
        "tool_choice" | "function_call" => value == "none" || value == "auto",
        "response_format" => value["type"] == "text",
        "modalities" => value.as_array().is_some_and(|kinds| kinds.iter().all(|kind| kind == "text")),
        "logit_bias" => {
            value.as_object().is_some_and(|biases| biases.values().all(|bias| bias.as_f64() == Some(0.0)))
        }
        _ => false,
    }
}
