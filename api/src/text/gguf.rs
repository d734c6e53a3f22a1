//! The text side of a GGUF file: its metadata, rewritten as the `tokenizer.json` that it came from.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, json};
use tandem_model::gguf::{Metadata, Value};

use super::pre_tokenizer::PreTokenizer;
use super::vocabulary::SPACE_MARK;
use super::{Description, OpenError};
use crate::SamplingOptions;

// Values of `tokenizer.ggml.token_type`.
const NORMAL: usize = 1;
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;

/// A file has one EOS id, but a model may end its turn with any of these.
const TURN_ENDS: [&str; 8] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
];

/// Each token's text and type, by id.
type Tokens<'a> = [(&'a str, usize)];

pub fn describe(metadata: &Metadata) -> Result<Description, OpenError> {
    let kind = metadata.require("tokenizer.ggml.model", Value::text)?;
    let texts = required_list(metadata, "tokens", Value::text)?;
    let types = metadata.list("tokenizer.ggml.token_type", Value::size)?.unwrap_or(vec![NORMAL; texts.len()]);
    let tokens = per_token(&texts, types, "token_type")?;
    let flag = |name: &str| metadata.get(&format!("tokenizer.ggml.{name}"), Value::bool);
    // Some files say that there is no such token by an id that is out of range.
    let id = |name: &str| -> Result<Option<usize>, OpenError> {
        let id = metadata.get(&format!("tokenizer.ggml.{name}_token_id"), |id| Some(id.size()))?;
        Ok(id.flatten().filter(|&id| id < tokens.len()))
    };

    let leading_space = kind == "llama" && flag("add_space_prefix")?.unwrap_or(true);
    let (mut tokenizer, usual_bos) = match kind {
        "llama" => (sentencepiece(metadata, &tokens, leading_space)?, true),
        "gpt2" => {
            let pre = PreTokenizer::named(metadata.get("tokenizer.ggml.pre", Value::text)?)?;
            (byte_level(metadata, pre)?, pre.bos)
        }
        _ => {
            let (what, known) = (format!("the tokenizer model {kind:?}"), "llama, gpt2".into());
            return Err(tandem_model::Error::Unknown { what, known }.into());
        }
    };
    // Of two tokens with one text, the first is the one to encode to.
    let vocab: Map<_, _> =
        texts.iter().enumerate().rev().map(|(id, text)| ((*text).into(), id.into())).collect();
    tokenizer["model"]["vocab"] = vocab.into();
    tokenizer["added_tokens"] = added_tokens(&tokens, [id("bos")?, id("eos")?]);
    if let Some(bos) = id("bos")?
        && flag("add_bos_token")?.unwrap_or(usual_bos)
    {
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [{"ids": [bos]}, {"seq": "A"}],
            "pair": [{"ids": [bos]}, {"seq": "A"}, {"seq": "B"}],
        });
    }

    let mut named_tokens = BTreeMap::new();
    for (key, name) in
        [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        named_tokens.extend(id(key)?.map(|id| (name.into(), texts[id].into())));
    }
    let ends_turn = |&id: &usize| tokens[id].1 != NORMAL && TURN_ENDS.contains(&texts[id]);
    let declared = [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten();
    let stop_tokens = (0..tokens.len()).filter(ends_turn).chain(declared).map(|id| id as u32).collect();
    let template = metadata.get("tokenizer.chat_template", Value::text)?.map(String::from);
    Ok(Description {
        tokenizer,
        always_leading_space: leading_space,
        template,
        named_tokens,
        stop_tokens,
        sampling: sampling(metadata)?,
    })
}

fn sampling(metadata: &Metadata) -> Result<SamplingOptions, OpenError> {
    let number = |name: &str| metadata.get(&format!("general.sampling.{name}"), Value::float);
    Ok(SamplingOptions {
        temperature: number("temp")?,
        top_k: number("top_k")?.map(|count| count as u32),
        top_p: number("top_p")?,
        min_p: number("min_p")?,
        ..SamplingOptions::default()
    })
}

fn byte_level(metadata: &Metadata, pre: &PreTokenizer) -> Result<serde_json::Value, OpenError> {
    // As pairs, because a merge that is written as one string may not start with "#version".
    let merges = required_list(metadata, "merges", |merge| merge.text()?.split_once(' '))?;
    Ok(json!({
        "normalizer": pre.nfc.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre.definition(),
        "model": {"type": "BPE", "merges": merges, "ignore_merges": pre.ignore_merges},
    }))
}

/// SentencePiece joins the neighbours that make the best-scoring token, and of equals the leftmost.
/// That is BPE whose merges are all the ways to cut each token in two, by score and then by length.
fn sentencepiece(
    metadata: &Metadata,
    tokens: &Tokens,
    leading_space: bool,
) -> Result<serde_json::Value, OpenError> {
    let mut scored = per_token(tokens, required_list(metadata, "scores", Value::float)?, "scores")?;
    scored.retain(|&((_, kind), _)| kind == NORMAL);
    let pieces: HashSet<&str> = scored.iter().map(|&((text, _), _)| text).collect();
    let mut merges: Vec<(f32, (&str, &str))> = (scored.iter())
        .flat_map(|&((text, _), score)| {
            text.char_indices().skip(1).map(move |(at, _)| (score, text.split_at(at)))
        })
        .filter(|(_, (left, right))| pieces.contains(left) && pieces.contains(right))
        .collect();
    let lengths = |(left, right): (&str, &str)| (left.len(), right.len());
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| lengths(b.1).cmp(&lengths(a.1))));

    Ok(json!({
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE_MARK,
            "prepend_scheme": if leading_space { "always" } else { "never" },
            "split": false,
        },
        "model": {
            "type": "BPE",
            "merges": Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)),
            "byte_fallback": tokens.iter().any(|&(text, _)| text == "<0x00>"),
            "unk_token": tokens.iter().find(|&&(_, kind)| kind == UNKNOWN).map(|&(text, _)| text),
            "fuse_unk": true,
        },
    }))
}

/// The tokens that are matched whole. Those in `controls` are control tokens whatever their type,
/// if they look it: a model without BOS may give the id of an ordinary token for it.
fn added_tokens(tokens: &Tokens, controls: [Option<usize>; 2]) -> serde_json::Value {
    let added = tokens.iter().enumerate().filter_map(|(id, &(text, kind))| {
        let special = [UNKNOWN, CONTROL].contains(&kind)
            || controls.contains(&Some(id)) && text.starts_with('<') && text.ends_with('>')
            || kind == USER_DEFINED && TURN_ENDS.contains(&text);
        (special || kind == USER_DEFINED).then(|| {
            json!({
                "id": id, "content": text, "special": special,
                "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
            })
        })
    });
    added.collect()
}

fn required_list<'a, T>(
    metadata: &'a Metadata,
    name: &str,
    read: impl Fn(&'a Value) -> Option<T>,
) -> Result<Vec<T>, OpenError> {
    let key = format!("tokenizer.ggml.{name}");
    metadata.list(&key, read)?.ok_or_else(|| OpenError::Tokenizer(format!("the key {key} is missing")))
}

fn per_token<A: Copy, B>(tokens: &[A], values: Vec<B>, name: &str) -> Result<Vec<(A, B)>, OpenError> {
    if values.len() != tokens.len() {
        let problem =
            format!("tokenizer.ggml.{name} has {} entries for {} tokens", values.len(), tokens.len());
        return Err(OpenError::Tokenizer(problem));
    }
    Ok(tokens.iter().copied().zip(values).collect())
}
