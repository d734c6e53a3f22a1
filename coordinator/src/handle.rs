//! How the rest of the program talks to a running coordinator.

use tandem_step::{Sampled, Sampling, Steering};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{Incident, Status};

pub struct Request {
    pub prompt: Vec<u32>,
    /// Generation also ends when the context is full.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// Tokens that end the answer.
    pub stop_tokens: Vec<u32>,
    pub guide: Option<Box<dyn Guide>>,
    /// Each prompt token but the first is an event too, before the answer, with `sampling.logprobs`.
    pub score_prompt: bool,
    /// Positions in the prompt, in order, at which a later request is likely to part from it: where messages start.
    pub boundaries: Vec<usize>,
}

impl Request {
    pub fn new(prompt: Vec<u32>, max_tokens: Option<usize>, sampling: Sampling) -> Self {
        let (stop_tokens, boundaries) = (Vec::new(), Vec::new());
        Self { prompt, max_tokens, sampling, stop_tokens, guide: None, score_prompt: false, boundaries }
    }
}

/// Steers each token of an answer by those before it: penalties, biases, a grammar.
pub trait Guide: Send {
    /// For the token that follows `answer`, which between calls only grows. It must be quick, as every stream waits.
    /// An error ends the request.
    fn steer(&mut self, answer: &[u32]) -> Result<Steering, String>;

    /// Whether it will never steer again. Only then can tokens be guessed, or steps be queued ahead.
    fn is_spent(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// This token is one of the request's `stop_tokens`.
    Stop,
    Length,
}

/// One generated token. The last of an answer has `finish`.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub sampled: Sampled,
    pub finish: Option<Finish>,
    /// The prompt's tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// The incidents since its last event for which the request was replayed.
    pub repairs: Vec<Incident>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error(
        "the prompt has {prompt} tokens, but the context holds {context}, the answer included; \
         shorten the prompt or raise --context"
    )]
    TooLong { prompt: usize, context: usize },
    #[error("{0}")]
    Invalid(String),
    #[error("{0} requests are already waiting; try again later")]
    Busy(usize),
    #[error("the cluster is not ready: {0}")]
    Unavailable(String),
    /// The request had been accepted.
    #[error("{0}")]
    Failed(String),
}

/// An answer as it is made. Dropping it cancels the request.
pub type Generation = mpsc::UnboundedReceiver<Result<Event, RequestError>>;

/// A request on its way to the scheduler.
pub struct Command {
    pub request: Request,
    pub reply: oneshot::Sender<Result<Generation, RequestError>>,
}

#[derive(Clone)]
pub struct Coordinator {
    commands: mpsc::Sender<Command>,
    status: watch::Receiver<Status>,
}

impl Coordinator {
    /// A handle on whatever answers `commands`.
    pub fn new(commands: mpsc::Sender<Command>, status: watch::Receiver<Status>) -> Self {
        Self { commands, status }
    }

    /// Queues a request, or says why it is refused.
    pub async fn generate(&self, request: Request) -> Result<Generation, RequestError> {
        let stopped = || RequestError::Unavailable("the coordinator has stopped".into());
        let (reply, answer) = oneshot::channel();
        self.commands.send(Command { request, reply }).await.map_err(|_| stopped())?;
        answer.await.map_err(|_| stopped())?
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// Wakes whenever the status changes, other than in its load and totals.
    pub fn watch(&self) -> watch::Receiver<Status> {
        self.status.clone()
    }
}
