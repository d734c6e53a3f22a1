//! Which tokens a grammar allows next, by llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::lark::lark;
use crate::calls::Format;
use crate::{Chat, Error, Text};

/// llguidance follows a chain of `$ref`s by recursion. This is address space, of which only what is used counts.
const STACK_BYTES: usize = 1 << 30;

/// The vocabulary, arranged for grammars.
pub struct Compiler(ParserFactory);

pub struct Grammar(Matcher);

impl Compiler {
    pub fn new(text: &Text) -> Result<Self, String> {
        let &[first_stop, ..] = text.stop_tokens() else { return Err("this model has no stop token".into()) };
        let spell = |token| match text.marked_bytes(token) {
            _ if text.stop_tokens().contains(&token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], text.token_bytes(token)].concat()
            }
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.into(),
        };
        let words = Vec::from_iter((0..text.embeddings() as u32).map(spell));
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_stop), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(text.stop_tokens())));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| cause.to_string())?;
        // Its logs and its verbose errors would hold the answer.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    fn compile(&self, text: &Text, source: String) -> Result<Grammar, String> {
        let compile = || {
            let parser = self.0.create_parser(TopLevelGrammar::from_lark(source));
            let mut grammar = Grammar(Matcher::new(Ok(parser.map_err(first_line)?)));
            // The first mask is the slowest, and what it finds is kept.
            let starts = grammar.mask()?.iter().any(|token| !text.token_bytes(token).trim_ascii().is_empty());
            if starts { Ok(grammar) } else { Err("no text fits it".to_owned()) }
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|cause| cause.to_string())?.join().map_err(|_| "it cannot be compiled")?
        })
    }
}

impl Grammar {
    /// `None` if the answer is free.
    pub fn new(
        text: &Text,
        schema: Option<&Value>,
        calls: Option<(&Chat, &Format)>,
    ) -> Result<Option<Self>, Error> {
        let Some(source) = lark(schema, calls)? else { return Ok(None) };
        let cause = match text.compiler().and_then(|compiler| compiler.compile(text, source)) {
            Ok(grammar) => return Ok(Some(grammar)),
            Err(cause) => cause,
        };
        // If both were given, the schema alone shows which of them is at fault.
        let parameter =
            if calls.is_some() { Self::new(text, schema, None).map(|_| "tools")? } else { "response_format" };
        Err(Error::invalid(parameter, format!("a schema cannot be enforced: {cause}")))
    }

    pub fn push(&mut self, token: u32) -> Result<(), String> {
        self.0
            .consume_token(token)
            .map_err(|cause| format!("the answer left its grammar: {}", first_line(cause)))
    }

    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        self.0
            .compute_mask_or_eos()
            .map_err(|cause| format!("the grammar cannot be followed: {}", first_line(cause)))
    }
}

/// llguidance's errors go on to quote the grammar.
fn first_line(cause: impl ToString) -> String {
    cause.to_string().lines().next().unwrap_or_default().into()
}

impl Clone for Grammar {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}
