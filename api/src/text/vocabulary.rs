//! The tokenizer, and the bytes that each of its tokens spells.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use aho_corasick::AhoCorasick;
use serde_json::{Value, json};
use tokenizers::{EncodeOptions, Result, Tokenizer};

/// SentencePiece's stand-in for a space.
pub const SPACE_MARK: char = '▁';
/// Noncharacters that break up a control token. The tokenizer looks for control tokens first and
/// normalizes second, and its normalizer is made to delete these, which leaves the token as text.
pub const BREAK: &str = "\u{fdd0}\u{fdef}\u{fdd7}";
/// Far above any vocabulary. Tables are indexed by id, so an absurd one must not size them.
const MAX_ID: u64 = 1 << 24;

/// Which of the tokenizer's added tokens a text may hold.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    Nothing,
    /// Those such as `<think>` and `<tool_call>`, which are not control tokens but frame parts of a message.
    Tags,
}

pub struct Vocabulary {
    tokenizer: Tokenizer,
    spellings: Vec<Box<[u8]>>,
    controls: BTreeSet<u32>,
    /// The texts of `controls`, and then those of tags.
    framing: AhoCorasick,
    /// What the tokenizer puts before every text: BOS, or nothing.
    opening: Vec<u32>,
    always_leading_space: bool,
    /// Encoding puts a space before a text, so one at the start of an answer is not part of it.
    pub adds_leading_space: bool,
}

impl Vocabulary {
    /// `definition` is the contents of a `tokenizer.json`.
    pub fn new(mut definition: Value, always_leading_space: bool) -> Result<Self> {
        tokenizers::canonicalize_value(&mut definition)?;
        let model = &definition["model"];
        if model["type"] != "BPE" {
            return Err(format!("its model is {}, and only BPE is supported", model["type"]).into());
        }
        let vocab = model["vocab"].as_object().filter(|vocab| !vocab.is_empty()).ok_or("it has no tokens")?;
        if let Some(id) = vocab.values().find(|id| id.as_u64().is_none_or(|id| id > MAX_ID)) {
            return Err(format!("{id} is not a token id").into());
        }
        let byte_level = model["byte_level"] == true;
        add_break(&mut definition);
        let tokenizer = tokenizers::from_json(&definition.to_string())?;

        let alphabet = byte_level.then(byte_alphabet);
        let mut spellings = Vec::new();
        let mut spell = |id: u32, bytes: Vec<u8>| {
            spellings.resize(spellings.len().max(id as usize + 1), Box::default());
            spellings[id as usize] = bytes.into();
        };
        for (token, id) in tokenizer.get_vocab(false) {
            spell(id, alphabet.as_ref().map_or_else(|| piece_bytes(&token), |map| mapped_bytes(&token, map)));
        }
        let (mut controls, mut control_texts, mut tags) = (BTreeSet::new(), Vec::new(), Vec::new());
        for (id, token) in tokenizer.get_added_vocabulary().get_added_tokens_decoder() {
            spell(id, if byte_level { token.content.clone().into() } else { piece_bytes(&token.content) });
            if token.special {
                controls.insert(id);
                control_texts.push(token.content);
            } else if is_tag(&token.content) {
                tags.push(token.content);
            }
        }

        let mut vocabulary = Self {
            opening: encode(&tokenizer, "", true)?,
            tokenizer,
            spellings,
            controls,
            framing: AhoCorasick::new(control_texts.iter().chain(&tags))?,
            always_leading_space,
            adds_leading_space: false,
        };
        let letter = vocabulary.encode("a")?;
        vocabulary.adds_leading_space =
            letter.first().is_some_and(|&id| vocabulary.bytes(id).starts_with(b" "));
        Ok(vocabulary)
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.spellings.get(id as usize).map_or(&[], |bytes| bytes)
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.controls.contains(&id)
    }

    /// Control tokens are parsed, and none is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let doubled = self.always_leading_space && text.starts_with([' ', SPACE_MARK]);
        let text = if doubled { Cow::Owned(format!(" {text}")) } else { Cow::Borrowed(text) };
        encode(&self.tokenizer, &text, false)
    }

    /// As [`Self::encode`], led by BOS if the model wants one and the text does not start with it.
    pub fn encode_with_bos(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.encode(text)?;
        Ok(if ids.starts_with(&self.opening) { ids } else { [&self.opening[..], &ids].concat() })
    }

    /// A text that encodes to what `text` would if the tokenizer had only the added tokens that are trusted.
    pub fn disarm(&self, text: &str, trust: Trust) -> String {
        let after_first_character = |start| text.ceil_char_boundary(start + 1);
        let cuts: BTreeSet<usize> = self
            .framing
            .find_overlapping_iter(text)
            .filter(|found| trust == Trust::Nothing || found.pattern().as_usize() < self.controls.len())
            .map(|found| after_first_character(found.start()))
            .collect();
        let (mut disarmed, mut done) = (String::with_capacity(text.len()), 0);
        for cut in cuts {
            disarmed.extend([&text[done..cut], BREAK]);
            done = cut;
        }
        disarmed + &text[done..]
    }

    /// As [`Self::disarm`], for a name or a key, around which a template may write angle brackets.
    pub fn disarm_name(&self, name: &str, trust: Trust) -> String {
        let framed = self.disarm(&format!("<{name}>"), trust);
        framed.strip_circumfix('<', '>').unwrap_or(&framed).into()
    }
}

fn encode(tokenizer: &Tokenizer, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
    let options = EncodeOptions::default()
        .with_add_special_tokens(add_special_tokens)
        .without_padding()
        .without_truncation();
    let mut tokens = Vec::new();
    tokenizer.encode_into(text, &options, &mut tokens)?;
    Ok(tokens.into_iter().map(u32::from).collect())
}

fn is_tag(text: &str) -> bool {
    text.starts_with(['<', '[']) && text.ends_with(['>', ']'])
}

/// Makes a tokenizer delete [`BREAK`], and only after it has looked for control tokens and tags.
fn add_break(definition: &mut Value) {
    let delete = json!({"type": "Replace", "pattern": {"String": BREAK}, "content": ""});
    let normalizers = [delete, definition["normalizer"].take()].into_iter().filter(|step| !step.is_null());
    definition["normalizer"] = json!({"type": "Sequence", "normalizers": Vec::from_iter(normalizers)});
    let added = definition.get_mut("added_tokens").and_then(Value::as_array_mut).into_iter().flatten();
    for token in
        added.filter(|token| token["special"] == true || token["content"].as_str().is_some_and(is_tag))
    {
        token["normalized"] = false.into();
    }
}

/// Byte-level BPE writes a printable byte as itself, and the others in order from U+0100.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

fn mapped_bytes(token: &str, alphabet: &HashMap<char, u8>) -> Vec<u8> {
    let bytes: Option<Vec<u8>> = token.chars().map(|letter| alphabet.get(&letter).copied()).collect();
    bytes.unwrap_or_else(|| token.into())
}

/// A SentencePiece token is text with marks for spaces, or one byte as `<0x0A>`.
fn piece_bytes(token: &str) -> Vec<u8> {
    let digits = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => token.replace(SPACE_MARK, " ").into(),
    }
}
