//! What `tokenizer.ggml.pre` stands for: how byte-level BPE cuts text into words before it merges.

use serde_json::{Value, json};

use super::OpenError;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub struct PreTokenizer {
    names: &'static [&'static str],
    words: Words,
    /// Text is put in Unicode's composed form first.
    pub nfc: bool,
    /// A word that is in the vocabulary is taken whole.
    pub ignore_merges: bool,
    /// Texts start with BOS, unless the file says otherwise.
    pub bos: bool,
}

enum Words {
    Gpt2,
    /// Each digit alone, and GPT-2's words between them.
    DigitsThenGpt2,
    Pattern(&'static str),
}

const GPT2: PreTokenizer = PreTokenizer {
    names: &["gpt-2", "granite-docling"],
    words: Words::Gpt2,
    nfc: false,
    ignore_merges: false,
    bos: false,
};

const KNOWN: &[PreTokenizer] = &[
    GPT2,
    // Granite 3 files carry this name, and Granite 3.1's own tokenizer has no rule for digits.
    PreTokenizer { names: &["refact"], ..GPT2 },
    PreTokenizer { names: &["smollm", "starcoder"], words: Words::DigitsThenGpt2, ..GPT2 },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], words: Words::Pattern(QWEN2), nfc: true, ..GPT2 },
    PreTokenizer { names: &["qwen35"], words: Words::Pattern(QWEN35), nfc: true, ..GPT2 },
    PreTokenizer { names: &["dbrx", "smaug-bpe"], words: Words::Pattern(LLAMA3), ..GPT2 },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        words: Words::Pattern(LLAMA3),
        ignore_merges: true,
        bos: true,
        ..GPT2
    },
    PreTokenizer {
        names: &["tekken", "pixtral"],
        words: Words::Pattern(TEKKEN),
        ignore_merges: true,
        bos: true,
        ..GPT2
    },
];

impl PreTokenizer {
    pub fn named(name: Option<&str>) -> Result<&'static Self, OpenError> {
        let Some(name) = name.filter(|name| !["", "default"].contains(name)) else {
            tracing::warn!(
                "the GGUF file names no pre-tokenizer, so text is cut as GPT-2 cuts it; \
                 if answers are poor, get a newer conversion"
            );
            return Ok(&GPT2);
        };
        KNOWN.iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
            let known = Vec::from_iter(KNOWN.iter().flat_map(|known| known.names).copied()).join(", ");
            tandem_model::Error::Unknown { what: format!("the pre-tokenizer {name:?}"), known }.into()
        })
    }

    /// The `pre_tokenizer` of a `tokenizer.json`.
    pub fn definition(&self) -> Value {
        let bytes = |gpt2: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": gpt2});
        let steps = match self.words {
            Words::Gpt2 => return bytes(true),
            Words::DigitsThenGpt2 => [json!({"type": "Digits", "individual_digits": true}), bytes(true)],
            Words::Pattern(pattern) => [
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
                bytes(false),
            ],
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}
