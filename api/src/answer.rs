//! The one generation call: text in, through the coordinator, text out.

use tandem_coordinator::{Coordinator, Event, Finish, Generation, RequestError};
use tandem_step::{Sampled, Sampling};

use crate::text::Detokenizer;
use crate::{Error, Prompt, Request, Text};

/// One generated token.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// What may now be shown. It is empty while a character or a stop string could be half written.
    pub text: String,
    /// The token and its log probabilities; [`Text::token_bytes`] spells the ids.
    pub sampled: Sampled,
    /// Present on the last piece.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// [`Finish::Stop`] for a stop token or a stop string.
    pub finish: Finish,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

/// An answer as it is made. Dropping it cancels the request.
pub struct Answer {
    /// Gone once the answer has ended.
    generation: Option<Generation>,
    detokenizer: Detokenizer,
    usage: Usage,
}

/// Checks, tokenizes and queues a request.
pub async fn generate(coordinator: &Coordinator, text: &Text, request: Request) -> Result<Answer, Error> {
    request.check()?;
    let Request { prompt, sampling, stop, max_tokens } = request;
    let detokenizer = Detokenizer::new(text, stop, matches!(prompt, Prompt::Chat(_)));
    let tokenizing = text.clone();
    let prompt = tokio::task::spawn_blocking(move || tokenizing.tokenize(&prompt)).await??;
    let usage = Usage { prompt_tokens: prompt.len(), completion_tokens: 0 };
    // No probability is too small for the likeliest token to stay.
    let sampling = Sampling { top_p: sampling.top_p.max(f32::MIN_POSITIVE), ..sampling };
    let stop_tokens = text.stop_tokens().to_vec();
    let request = tandem_coordinator::Request {
        stop_tokens,
        ..tandem_coordinator::Request::new(prompt, max_tokens, sampling)
    };
    Ok(Answer { generation: Some(coordinator.generate(request).await?), detokenizer, usage })
}

impl Answer {
    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }

    /// The next piece. `None` follows a piece with an `end` or an error, and nothing else.
    ///
    /// Cancelling this call loses no piece.
    pub async fn next(&mut self) -> Option<Result<Piece, Error>> {
        let lost =
            || Err(RequestError::Failed("the coordinator stopped before the answer was complete".into()));
        let event = self.generation.as_mut()?.recv().await.unwrap_or_else(lost);
        let piece = event.map(|event| self.piece(event));
        if !matches!(piece, Ok(Piece { end: None, .. })) {
            self.generation = None;
        }
        Some(piece.map_err(Error::from))
    }

    fn piece(&mut self, Event { sampled, finish, .. }: Event) -> Piece {
        self.usage.completion_tokens += 1;
        if finish != Some(Finish::Stop) {
            self.detokenizer.push(sampled.token);
        }
        let (text, stopped) = self.detokenizer.release(finish.is_some());
        let finish = if stopped { Some(Finish::Stop) } else { finish };
        Piece { text, sampled, end: finish.map(|finish| End { finish, usage: self.usage }) }
    }
}
