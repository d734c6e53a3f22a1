//! `/v1/completions`.

use serde_json::{Map, Value, json};
use tandem_step::Sampled;

use super::{Endpoint, Fields, LOWEST_LOGPROB, token_name};
use crate::{Error, Prompt, Text};

pub struct Completions {
    /// Characters of prompt and answer before the next token.
    offset: usize,
}

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const DEFAULT_MAX_TOKENS: Option<usize> = Some(16);

    fn read(fields: &mut Fields) -> Result<(Self, Prompt), Error> {
        let prompt = match fields.require("prompt")? {
            Value::Array(mut batch) if batch.len() == 1 && !batch[0].is_number() => batch.remove(0),
            prompt => prompt,
        };
        if let Value::String(text) = prompt {
            return Ok((Self { offset: text.chars().count() }, Prompt::Text(text)));
        }
        let problem = "must be one string or one list of token ids; send each prompt in a request of its own";
        let tokens = serde_json::from_value(prompt).map_err(|_| fields.invalid("prompt", problem))?;
        Ok((Self { offset: 0 }, Prompt::Tokens(tokens)))
    }

    fn read_logprobs(fields: &mut Fields) -> Result<Option<u8>, Error> {
        fields.take("logprobs")
    }

    fn content(&mut self, text: String, _streaming: bool) -> (&'static str, Value) {
        ("text", text.into())
    }

    fn logprobs(&mut self, text: &Text, tokens: &[&Sampled]) -> Value {
        let name = |token| token_name(text.token_bytes(token));
        let (mut names, mut chosen, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (token, logprobs) in
            tokens.iter().filter_map(|sampled| Some((sampled.token, sampled.logprobs.as_ref()?)))
        {
            // The chosen token is always among the alternatives. Of two with one name, the likelier stays.
            let mut top = Map::new();
            for &(token, logprob) in logprobs.top.iter().chain([&(token, logprobs.chosen)]) {
                top.entry(name(token)).or_insert(logprob.max(LOWEST_LOGPROB).into());
            }
            names.push(name(token));
            chosen.push(logprobs.chosen.max(LOWEST_LOGPROB));
            tops.push(top);
            offsets.push(self.offset);
            self.offset += text.shown_bytes(token).iter().filter(|byte| !matches!(byte, 0x80..0xc0)).count();
        }
        json!({"tokens": names, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets})
    }
}
