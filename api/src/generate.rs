//! The one generation call: checks a request, makes tokens of it, and queues it.

use tandem_coordinator::Coordinator;
use tandem_step::Sampling;

use crate::answer::Reader;
use crate::calls::Parser;
use crate::error::{aside, ensure};
use crate::guide::{Grammar, Guide};
use crate::text::Encoded;
use crate::{Answer, Error, Prompt, Request, Text};

/// A request that has passed every check but the cluster's, and may be answered more than once.
pub struct Prepared {
    tokens: Vec<u32>,
    boundaries: Vec<usize>,
    sampling: Sampling,
    max_tokens: Option<usize>,
    score_prompt: bool,
    guide: Option<Guide>,
    reader: Reader,
}

pub async fn generate(coordinator: &Coordinator, text: &Text, request: Request) -> Result<Answer, Error> {
    let preparing = text.clone();
    aside(move || Prepared::new(&preparing, request)).await?.queue(coordinator, text, 0).await
}

impl Prepared {
    /// A long prompt or a schema keeps the thread busy.
    pub fn new(text: &Text, request: Request) -> Result<Self, Error> {
        request.check(text)?;
        let Encoded { tokens, boundaries, thought, budget } = text.encode(&request.prompt)?;
        let chat = if let Prompt::Chat(chat) = &request.prompt { Some(chat) } else { None };
        let calls = chat.filter(|chat| !chat.offered().is_empty()).zip(text.call_format());
        let grammar = Grammar::new(text, request.schema.as_ref(), calls)?;
        let continues = chat.is_none_or(|chat| !chat.prefill.is_empty());
        ensure(
            chat.is_none() || !continues || grammar.is_none(),
            "messages",
            "an answer that continues a message cannot be held to a schema or to a call",
        )?;
        let parser = calls.map(|(chat, format)| Parser::new(format, &chat.tools, chat.single_call));
        let sampling = request.sampling(text);
        Ok(Self {
            reader: Reader::new(text, request.stop, continues, thought, parser, grammar.is_some()),
            guide: Guide::new(text, request.sampling, thought, budget, grammar),
            tokens,
            boundaries,
            sampling,
            max_tokens: request.max_tokens,
            score_prompt: request.score_prompt,
        })
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Each `index` draws with a seed of its own.
    pub async fn queue(&self, coordinator: &Coordinator, text: &Text, index: u64) -> Result<Answer, Error> {
        let sampling = Sampling { seed: self.sampling.seed.wrapping_add(index), ..self.sampling };
        let request = tandem_coordinator::Request {
            stop_tokens: text.stop_tokens().into(),
            guide: self.guide.clone().map(|guide| Box::new(guide) as _),
            score_prompt: self.score_prompt,
            boundaries: self.boundaries.clone(),
            ..tandem_coordinator::Request::new(self.tokens.clone(), self.max_tokens, sampling)
        };
        let generation = coordinator.generate(request).await?;
        Ok(Answer::new(generation, self.reader.clone(), self.tokens.len(), self.score_prompt))
    }
}
