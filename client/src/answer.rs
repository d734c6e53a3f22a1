use tandem_proto::inference::Digest;
use tonic::Streaming;

use crate::client::Deadline;
use crate::{End, Error, Incident, Message, PieceKind, Role, Token, Update};

/// An answer as it is made. Dropping it cancels the request.
pub struct Answer {
    /// Gone once the answer has ended, well or badly.
    stream: Option<Streaming<Update>>,
    deadline: Deadline,
    digest: Digest,
    reply: Reply,
    failure: Option<Error>,
}

/// A whole answer, whose tokens have matched their digest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    /// The text, reasoning and calls, ready to join the messages of the next request.
    pub message: Message,
    /// Every generated token, the one that ended the turn included.
    pub tokens: Vec<Token>,
    /// With `score_prompt`: the prompt's tokens from its second on.
    pub prompt_scores: Vec<Token>,
    /// Why the answer ended, its usage and its integrity verdict.
    pub end: End,
}

/// Incidents as they happen.
pub struct Incidents {
    pub(crate) stream: Streaming<Incident>,
    pub(crate) deadline: Deadline,
}

impl Answer {
    pub(crate) fn new(stream: Streaming<Update>, deadline: Deadline) -> Self {
        let reply = Reply { message: Message::new(Role::Assistant, ""), ..Reply::default() };
        Self { stream: Some(stream), deadline, digest: Digest::default(), reply, failure: None }
    }

    /// The next update. `None` follows only one with an `end` whose digest has matched; an error repeats.
    ///
    /// Cancelling this call loses no update.
    pub async fn next(&mut self) -> Result<Option<Update>, Error> {
        let Some(stream) = &mut self.stream else { return self.failure.clone().map_or(Ok(None), Err) };
        let update = self.deadline.bound(stream.message()).await.and_then(|update| self.take(update));
        if !matches!(update, Ok(Update { end: None, .. })) {
            (self.stream, self.failure) = (None, update.as_ref().err().cloned());
        }
        update.map(Some)
    }

    /// Waits for the rest, and gives all of the answer, what [`Self::next`] has given included.
    pub async fn finish(mut self) -> Result<Reply, Error> {
        while self.next().await?.is_some() {}
        Ok(self.reply)
    }

    fn take(&mut self, update: Option<Update>) -> Result<Update, Error> {
        let update = update.ok_or_else(|| Error::Failed("the stream ended before the answer did".into()))?;
        let Reply { message, tokens, prompt_scores, end } = &mut self.reply;
        update.token.iter().for_each(|token| self.digest.add(token.id));
        tokens.extend(update.token.clone());
        prompt_scores.extend_from_slice(&update.prompt_scores);
        for piece in update.pieces.iter().filter_map(|piece| piece.kind.as_ref()) {
            match (piece, message.calls.last_mut()) {
                (PieceKind::Text(text), _) => message.content += text,
                (PieceKind::Reasoning(text), _) => message.reasoning += text,
                (PieceKind::Call(call), _) => message.calls.push(call.clone()),
                (PieceKind::Arguments(text), Some(call)) => call.arguments += text,
                (PieceKind::Arguments(_), None) => {
                    return Err(Error::Failed("arguments came before any call".into()));
                }
            }
        }
        match &update.end {
            Some(last) if last.digest != self.digest.bytes() => return Err(Error::Corrupt),
            Some(last) => *end = last.clone(),
            None => (),
        }
        Ok(update)
    }
}

impl Incidents {
    /// Waits for the next incident. `None` means that the server has shut down.
    pub async fn next(&mut self) -> Result<Option<Incident>, Error> {
        self.deadline.bound(self.stream.message()).await
    }
}
