//! A model's own way from text to tokens and back.

mod conversation;
mod detokenizer;
mod dialect;
mod folder;
mod gguf;
mod pre_tokenizer;
mod template;
mod tojson;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use conversation::{Writer, Written};
pub(crate) use detokenizer::Detokenizer;
use dialect::Dialect;
use tandem_model::{Model, Source};
use template::Template;
use vocabulary::Vocabulary;

use crate::calls::Format;
use crate::error::ensure;
use crate::guide::Compiler;
use crate::thought::Thought;
use crate::{Error, Prompt, SamplingOptions};

/// Why a model's tokenizer cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot read {}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("the model's tokenizer cannot be used: {0}")]
    Tokenizer(String),
    #[error(transparent)]
    Model(#[from] tandem_model::Error),
}

/// What a folder or a GGUF file says about text.
struct Description {
    /// In the form of `tokenizer.json`.
    tokenizer: serde_json::Value,
    /// A text that opens with a space gets SentencePiece's leading space as well.
    always_leading_space: bool,
    template: Option<String>,
    /// `bos_token`, `eos_token` and the like, as the template knows them.
    named_tokens: BTreeMap<String, String>,
    stop_tokens: Vec<u32>,
    sampling: SamplingOptions,
}

/// A prompt as the model gets it.
#[derive(Default)]
pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    /// Where messages start, the assistant's next one included. Or else the prompt's end.
    pub boundaries: Vec<usize>,
    /// Where reasoning stands at the prompt's end, if the answer can have any.
    pub thought: Option<Thought>,
    /// The most tokens of reasoning.
    pub budget: Option<usize>,
}

/// A model's tokenizer, chat template and stop tokens. Clones share them.
#[derive(Clone)]
pub struct Text(Arc<Shared>);

struct Shared {
    vocabulary: Vocabulary,
    /// Or why there is no chat. Such a model still completes text.
    chat: Result<(Template, Dialect), String>,
    stop_tokens: Vec<u32>,
    /// The tokens that start tool calls.
    markers: Vec<u32>,
    sampling: SamplingOptions,
    compiler: OnceLock<Result<Compiler, String>>,
    /// The model's rows of embeddings, which may be more or fewer than the tokenizer's tokens.
    embeddings: usize,
}

impl Text {
    pub fn open(model: &Model) -> Result<Self, OpenError> {
        Self::from_source(model.source(), model.spec().vocab)
    }

    /// The text side alone, of a model that embeds the token ids below `embeddings`.
    pub fn from_source(source: &Source, embeddings: usize) -> Result<Self, OpenError> {
        let Description {
            tokenizer,
            always_leading_space,
            template,
            named_tokens,
            stop_tokens,
            mut sampling,
        } = match source {
            Source::Folder(path) => folder::describe(path)?,
            Source::Gguf(metadata) => gguf::describe(metadata)?,
        };
        let vocabulary = Vocabulary::new(tokenizer, always_leading_space)
            .map_err(|cause| OpenError::Tokenizer(cause.to_string()))?;
        let eos = named_tokens.get("eos_token").and_then(|token| vocabulary.id(token));
        let stop_tokens: BTreeSet<u32> =
            stop_tokens.into_iter().chain(eos).filter(|&token| (token as usize) < embeddings).collect();
        if let Err(problem) = sampling.check(embeddings) {
            tracing::warn!("the model's sampling defaults are not used, because of its {problem}");
            sampling = SamplingOptions::default();
        }
        let chat = match template {
            Some(source) => Template::new(&source, named_tokens)
                .map(|template| {
                    let dialect = Dialect::new(&source, &template, &vocabulary);
                    (template, dialect)
                })
                .map_err(|cause| format!("the model's chat template cannot be used: {cause}")),
            None => Err("this model has no chat template, so it can only complete text; \
                         use /v1/completions, or an instruction-tuned model"
                .into()),
        };
        let markers = chat.iter().filter_map(|(_, dialect)| dialect.format).flat_map(Format::tags);
        Ok(Self(Arc::new(Shared {
            markers: markers.filter_map(|marker| vocabulary.id(marker)).collect(),
            vocabulary,
            chat,
            sampling,
            compiler: OnceLock::new(),
            stop_tokens: Vec::from_iter(stop_tokens),
            embeddings,
        })))
    }

    /// Whether [`Prompt::Chat`] can be served.
    pub fn can_chat(&self) -> bool {
        self.0.chat.is_ok()
    }

    /// What the model's own files say about sampling.
    pub fn sampling_defaults(&self) -> &SamplingOptions {
        &self.0.sampling
    }

    /// The tokens that end an answer, in order.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.0.stop_tokens
    }

    /// What a token spells, which may be part of a character. Nothing, if the tokenizer lacks it.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.vocabulary.bytes(token)
    }

    /// What a token adds to an answer: a control token adds nothing.
    pub(crate) fn shown_bytes(&self, token: u32) -> &[u8] {
        if self.0.vocabulary.is_control(token) { &[] } else { self.token_bytes(token) }
    }

    /// As [`Self::shown_bytes`], but a control token that starts tool calls is spelled.
    pub(crate) fn marked_bytes(&self, token: u32) -> &[u8] {
        if self.0.markers.contains(&token) { self.token_bytes(token) } else { self.shown_bytes(token) }
    }

    /// Encoding puts a space before a text, so one at the start of an answer is not part of it.
    pub(crate) fn adds_leading_space(&self) -> bool {
        self.0.vocabulary.adds_leading_space
    }

    pub(crate) fn embeddings(&self) -> usize {
        self.0.embeddings
    }

    pub(crate) fn call_format(&self) -> Option<&'static Format> {
        self.0.chat.as_ref().ok()?.1.format
    }

    /// The first call takes a while.
    pub(crate) fn compiler(&self) -> Result<&Compiler, String> {
        self.0.compiler.get_or_init(|| Compiler::new(self)).as_ref().map_err(String::clone)
    }

    /// The ids that the model is to continue. A long prompt keeps the thread busy.
    pub fn tokenize(&self, prompt: &Prompt) -> Result<Vec<u32>, Error> {
        Ok(self.encode(prompt)?.tokens)
    }

    pub(crate) fn encode(&self, prompt: &Prompt) -> Result<Encoded, Error> {
        let Shared { vocabulary, embeddings, .. } = &*self.0;
        let parameter = if matches!(prompt, Prompt::Chat(_)) { "messages" } else { "prompt" };
        let invalid = |cause| Error::invalid(parameter, cause);
        let mut encoded = Encoded::default();
        match prompt {
            Prompt::Chat(chat) => {
                let (template, dialect) =
                    self.0.chat.as_ref().map_err(|cause| Error::invalid(parameter, cause))?;
                let Written { text, thought, budget } =
                    Writer { template, dialect, vocabulary }.write(chat)?;
                let tokens = vocabulary.encode(&text).map_err(invalid)?;
                // No message can hold a control token, so each of these is the template's.
                let boundaries =
                    (1..tokens.len()).filter(|&at| Some(tokens[at]) == dialect.turn_start).collect();
                encoded = Encoded { tokens, boundaries, thought, budget };
            }
            Prompt::Text(text) => encoded.tokens = vocabulary.encode_with_bos(text).map_err(invalid)?,
            Prompt::Tokens(tokens) => encoded.tokens.clone_from(tokens),
        }
        if encoded.boundaries.is_empty() {
            encoded.boundaries.push(encoded.tokens.len());
        }
        let &token = encoded.tokens.iter().max().ok_or_else(|| Error::invalid(parameter, "is empty"))?;
        let problem = format_args!("holds the token {token}, but the model's ids are below {embeddings}");
        ensure((token as usize) < *embeddings, parameter, problem)?;
        Ok(encoded)
    }
}
