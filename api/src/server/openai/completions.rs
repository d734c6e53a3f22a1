//! `/v1/completions`.

use serde_json::{Map, Value, json};
use tandem_step::Sampled;

use super::options::MAX_CHOICES;
use super::{Endpoint, Fields, LOWEST_LOGPROB, token_name};
use crate::{Error, Piece, Prompt, Request, Text, Update, join};

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Clone)]
pub struct Completions {
    /// The prompt, if it is to be echoed and has not been yet.
    echo: String,
    /// Likewise its first token, which has no score, and the characters that this token spans.
    first: Option<(u32, usize)>,
    /// Characters of prompt and answer before the next generated token.
    offset: usize,
}

#[derive(Default)]
struct Columns {
    names: Vec<String>,
    chosen: Vec<Value>,
    tops: Vec<Value>,
    offsets: Vec<usize>,
}

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn read(fields: &mut Fields, text: &Text) -> Result<Vec<(Self, Request)>, Error> {
        let prompts = match fields.require("prompt")? {
            Value::Array(batch) if batch.first().is_some_and(|first| !first.is_number()) => batch,
            prompt => vec![prompt],
        };
        if prompts.len() > MAX_CHOICES {
            return Err(fields.invalid("prompt", format!("takes at most {MAX_CHOICES} prompts")));
        }
        let (echo, logprobs) = (fields.take("echo")?.unwrap_or(false), fields.take("logprobs")?);
        let max_tokens = fields.take("max_tokens")?.or(Some(DEFAULT_MAX_TOKENS));
        let score_prompt = echo && (logprobs.is_some() || max_tokens == Some(0));
        let read = |prompt| {
            let (prompt, shown) = if let Value::String(prompt) = prompt {
                (Prompt::Text(prompt.clone()), prompt)
            } else {
                let problem = "must be a string, a list of token ids, or a list of either";
                let tokens: Vec<u32> =
                    serde_json::from_value(prompt).map_err(|_| fields.invalid("prompt", problem))?;
                let bytes = tokens.iter().filter(|_| echo).flat_map(|&token| text.token_bytes(token));
                let shown = String::from_utf8_lossy(&Vec::from_iter(bytes.copied())).into();
                (Prompt::Tokens(tokens), shown)
            };
            let offset = shown.chars().count();
            let choice = Self { echo: if echo { shown } else { String::new() }, first: None, offset };
            Ok((choice, Request { max_tokens, logprobs, score_prompt, ..Request::new(prompt) }))
        };
        prompts.into_iter().map(read).collect()
    }

    fn begin(&mut self, text: &Text, prompt: &[u32]) {
        // The tokenizer may have put BOS or a space before the text.
        let spelled = text.token_bytes(prompt[0]);
        let typed = [spelled, spelled.trim_ascii_start()]
            .into_iter()
            .find(|bytes| self.echo.as_bytes().starts_with(bytes));
        self.first = (!self.echo.is_empty()).then(|| (prompt[0], typed.map_or(0, characters)));
    }

    fn content(&mut self, pieces: Vec<Piece>, _streaming: bool) -> (&'static str, Value) {
        ("text", (std::mem::take(&mut self.echo) + &join(pieces).content).into())
    }

    fn logprobs(&mut self, text: &Text, updates: &[Update]) -> Value {
        let mut columns = Columns::default();
        if let Some((token, mut offset)) = self.first.take() {
            columns.add(text, &Sampled { token, logprobs: None }, 0);
            for scored in updates.iter().flat_map(|update| &update.prompt_scores) {
                columns.add(text, scored, offset.min(self.offset));
                offset += characters(text.token_bytes(scored.token));
            }
        }
        for sampled in updates.iter().flat_map(|update| &update.sampled) {
            columns.add(text, sampled, self.offset);
            self.offset += characters(text.shown_bytes(sampled.token));
        }
        let Columns { names, chosen, tops, offsets } = columns;
        json!({"tokens": names, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets})
    }
}

/// Those that start in these bytes.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| !matches!(byte, 0x80..0xc0)).count()
}

impl Columns {
    fn add(&mut self, text: &Text, Sampled { token, logprobs }: &Sampled, offset: usize) {
        let name = |token| token_name(text.token_bytes(token));
        let number = |logprob: f32| Value::from(logprob.max(LOWEST_LOGPROB));
        // The chosen token is always among the alternatives. Of two with one name, the likelier stays.
        let top = logprobs.as_ref().map(|logprobs| {
            let mut top = Map::new();
            for &(token, logprob) in logprobs.top.iter().chain([&(*token, logprobs.chosen)]) {
                top.entry(name(token)).or_insert(number(logprob));
            }
            top
        });
        self.names.push(name(*token));
        self.chosen.push(logprobs.as_ref().map(|logprobs| number(logprobs.chosen)).into());
        self.tops.push(top.into());
        self.offsets.push(offset);
    }
}
