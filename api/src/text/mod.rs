//! A model's own way from text to tokens and back.

mod detokenizer;
mod folder;
mod gguf;
mod pre_tokenizer;
mod template;
mod tojson;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use detokenizer::Detokenizer;
use tandem_model::{Model, Source};
use template::Template;
use vocabulary::Vocabulary;

use crate::{Error, Message, Prompt};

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
}

/// A model's tokenizer, chat template and stop tokens. Clones share them.
#[derive(Clone)]
pub struct Text(Arc<Shared>);

struct Shared {
    vocabulary: Vocabulary,
    /// Or why there is no chat. Such a model still completes text.
    template: Result<Template, String>,
    stop_tokens: Vec<u32>,
    /// The model's rows of embeddings, which may be more or fewer than the tokenizer's tokens.
    embeddings: usize,
}

impl Text {
    pub fn open(model: &Model) -> Result<Self, OpenError> {
        Self::from_source(model.source(), model.spec().vocab)
    }

    /// The text side alone, of a model that embeds the token ids below `embeddings`.
    pub fn from_source(source: &Source, embeddings: usize) -> Result<Self, OpenError> {
        let Description { tokenizer, always_leading_space, template, named_tokens, stop_tokens } =
            match source {
                Source::Folder(path) => folder::describe(path)?,
                Source::Gguf(metadata) => gguf::describe(metadata)?,
            };
        let vocabulary = Vocabulary::new(tokenizer, always_leading_space)
            .map_err(|cause| OpenError::Tokenizer(cause.to_string()))?;
        let eos = named_tokens.get("eos_token").and_then(|token| vocabulary.id(token));
        let stop_tokens: BTreeSet<u32> =
            stop_tokens.into_iter().chain(eos).filter(|&token| (token as usize) < embeddings).collect();
        let template = match template {
            Some(source) => Template::new(source, named_tokens)
                .map_err(|cause| format!("the model's chat template cannot be used: {cause}")),
            None => Err("this model has no chat template, so it can only complete text; \
                         use /v1/completions, or an instruction-tuned model"
                .into()),
        };
        Ok(Self(Arc::new(Shared {
            vocabulary,
            template,
            stop_tokens: Vec::from_iter(stop_tokens),
            embeddings,
        })))
    }

    /// Whether [`Prompt::Chat`] can be served.
    pub fn can_chat(&self) -> bool {
        self.0.template.is_ok()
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

    /// The ids that the model is to continue. A long prompt keeps the thread busy.
    pub fn tokenize(&self, prompt: &Prompt) -> Result<Vec<u32>, Error> {
        let (parameter, tokens) = match prompt {
            Prompt::Chat(messages) => ("messages", self.tokenize_chat(messages)),
            Prompt::Text(text) => ("prompt", self.0.vocabulary.encode_with_bos(text)),
            Prompt::Tokens(tokens) => ("prompt", Ok(tokens.clone())),
        };
        let tokens = tokens.map_err(|cause| Error::invalid(parameter, cause))?;
        let embeddings = self.0.embeddings;
        match tokens.iter().max() {
            None => Err(Error::invalid(parameter, "is empty")),
            Some(&token) if token as usize >= embeddings => Err(Error::invalid(
                parameter,
                format!("holds the token {token}, but the model's ids are below {embeddings}"),
            )),
            Some(_) => Ok(tokens),
        }
    }

    fn tokenize_chat(&self, messages: &[Message]) -> tokenizers::Result<Vec<u32>> {
        let (vocabulary, template) = (&self.0.vocabulary, self.0.template.as_ref().map_err(String::as_str)?);
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        let disarm = |message: &Message| Message {
            role: message.role,
            content: vocabulary.disarm(&message.content),
            name: message.name.as_deref().map(|name| vocabulary.disarm(name)),
        };
        let text = template
            .render(&Vec::from_iter(messages.iter().map(disarm)))
            .map_err(|cause| format!("the model's chat template refused them: {cause}"))?;
        if text.is_empty() {
            return Err("the model's chat template made no text of them".into());
        }
        vocabulary.encode(&text)
    }
}
