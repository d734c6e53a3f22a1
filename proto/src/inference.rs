//! The public API, and what its server and its clients must agree on beyond the messages.

use ring::digest::{Context, SHA256};

tonic::include_proto!("tandem.v1");

/// `inference.proto` as an encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/inference.bin"));

/// The trailer that names the field that a request was refused for.
pub const PARAMETER: &str = "tandem-parameter";
/// The trailer with the length of a prompt that does not fit.
pub const PROMPT_TOKENS: &str = "tandem-prompt-tokens";
/// The trailer with the length that a prompt must stay under.
pub const CONTEXT_TOKENS: &str = "tandem-context-tokens";

/// Makes [`End::digest`].
#[derive(Clone)]
pub struct Digest(Context);

impl Default for Digest {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Digest {
    pub fn add(&mut self, token: u32) {
        self.0.update(&token.to_le_bytes());
    }

    /// Of the tokens so far.
    pub fn bytes(&self) -> Vec<u8> {
        self.0.clone().finish().as_ref().into()
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }
}

impl From<&str> for generate_request::Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u32>> for generate_request::Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self::Tokens(TokenIds { ids })
    }
}

impl From<&str> for tokenize_request::Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<ChatRequest> for tokenize_request::Prompt {
    fn from(chat: ChatRequest) -> Self {
        Self::Chat(chat.into())
    }
}

impl Update {
    /// What this adds to the answer's text, without reasoning and calls.
    pub fn text(&self) -> String {
        let texts = self.pieces.iter().filter_map(|piece| match &piece.kind {
            Some(piece::Kind::Text(text)) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}
