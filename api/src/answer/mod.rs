//! What every protocol gets back: one stream of typed pieces.

mod reader;

pub(crate) use reader::Reader;
use tandem_coordinator::{Event, Generation, Incident, RequestError};
use tandem_step::Sampled;

use crate::{Error, Message, Role, ToolCall};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Reasoning(String),
    /// Starts a call. Only its `Arguments` come between it and their end.
    Call {
        id: String,
        name: String,
    },
    /// More of the JSON of the latest call.
    Arguments(String),
}

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// What may now be shown. There is nothing while a character, a stop string or a tag could be half written.
    pub pieces: Vec<Piece>,
    /// The token and its log probabilities; [`crate::Text::token_bytes`] spells the ids.
    /// There is none if only the prompt was to be scored.
    pub sampled: Option<Sampled>,
    /// In the first update, if they were asked for: the prompt's tokens from its second on.
    pub prompt_scores: Vec<Sampled>,
    /// So far.
    pub usage: Usage,
    /// Present in the last update.
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct End {
    pub finish: Finish,
    /// What went wrong under this answer, and was repaired before it reached a token.
    pub repairs: Vec<Incident>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    StopString(String),
    /// The model ended its turn, and waits for the results of its calls.
    Calls,
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Those of the prompt that came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of the completion that were reasoning.
    pub reasoning_tokens: usize,
}

/// An answer as it is made. Dropping it cancels the request.
pub struct Answer {
    /// Gone once the answer has ended.
    generation: Option<Generation>,
    reader: Reader,
    usage: Usage,
    /// The prompt's tokens whose scores have yet to come.
    unscored: usize,
    prompt_scores: Vec<Sampled>,
    repairs: Vec<Incident>,
}

impl Answer {
    pub(crate) fn new(generation: Generation, reader: Reader, prompt_tokens: usize, scored: bool) -> Self {
        Self {
            generation: Some(generation),
            reader,
            usage: Usage { prompt_tokens, ..Usage::default() },
            unscored: if scored { prompt_tokens - 1 } else { 0 },
            prompt_scores: Vec::new(),
            repairs: Vec::new(),
        }
    }

    /// The next update. `None` follows one with an `end` or an error, and nothing else.
    ///
    /// Cancelling this call loses no update.
    pub async fn next(&mut self) -> Option<Result<Update, Error>> {
        let lost =
            || Err(RequestError::Failed("the coordinator stopped before the answer was complete".into()));
        let update = loop {
            match self.generation.as_mut()?.recv().await.unwrap_or_else(lost) {
                Ok(event) => match self.update(event) {
                    Some(update) => break Ok(update),
                    None => continue,
                },
                Err(error) => break Err(error.into()),
            }
        };
        if !matches!(update, Ok(Update { end: None, .. })) {
            self.generation = None;
        }
        Some(update)
    }

    fn update(&mut self, event: Event) -> Option<Update> {
        let Event { sampled, finish, cached_tokens, repairs } = event;
        self.repairs.extend(repairs);
        self.usage.cached_tokens = cached_tokens;
        let (sampled, (pieces, finish)) = if self.unscored > 0 {
            self.unscored -= 1;
            self.prompt_scores.push(sampled);
            (None, (Vec::new(), Some(finish.map(|_| Finish::Length)?)))
        } else {
            let read = self.reader.read(sampled.token, finish);
            self.usage.completion_tokens += 1;
            self.usage.reasoning_tokens = self.reader.reasoning_tokens;
            (Some(sampled), read)
        };
        let end = finish.map(|finish| End { finish, repairs: std::mem::take(&mut self.repairs) });
        let prompt_scores = std::mem::take(&mut self.prompt_scores);
        Some(Update { pieces, sampled, prompt_scores, usage: self.usage, end })
    }
}

impl Piece {
    /// Adds this to `pieces`, as part of the last one if that is of its kind.
    pub(crate) fn add_to(self, pieces: &mut Vec<Self>) {
        match (pieces.last_mut(), self) {
            (_, Self::Text(more) | Self::Reasoning(more) | Self::Arguments(more)) if more.is_empty() => (),
            (Some(Self::Text(text)), Self::Text(more))
            | (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
            (_, piece) => pieces.push(piece),
        }
    }
}

/// The message that the pieces of an answer make.
pub fn join(pieces: impl IntoIterator<Item = Piece>) -> Message {
    let mut message = Message::new(Role::Assistant, "");
    for piece in pieces {
        match piece {
            Piece::Text(text) => message.content += &text,
            Piece::Reasoning(text) => *message.reasoning.get_or_insert_default() += &text,
            Piece::Call { id, name } => message.calls.push(ToolCall { id, name, arguments: String::new() }),
            Piece::Arguments(text) => {
                message.calls.last_mut().into_iter().for_each(|call| call.arguments += &text)
            }
        }
    }
    message
}
