//! A request that has been accepted. It outlives pages, slots and plans.

use tandem_step::{Allowed, Draw, MAX_TOP_LOGPROBS, Sampled, Sampling, Steering};

use super::head::Proposal;
use super::lookup::Lookup;
use super::store::{Key, extend_keys};
use crate::{Event, Finish, Guide, Incident, Request, RequestError};

/// Later requests have higher numbers.
pub(crate) type RequestId = u64;

pub(super) struct Job {
    pub id: RequestId,
    /// The prompt, then the answer so far.
    pub tokens: Vec<u32>,
    pub keys: Vec<Key>,
    pub prompt: usize,
    /// The positions that go through prefill, now and in any replay. A prompt that is scored has none.
    pub prefilled: usize,
    /// The position of the next token that the client gets.
    pub told: usize,
    /// The length of `tokens` at which the answer is cut off, unless the context ends first.
    pub limit: usize,
    pub boundaries: Vec<usize>,
    /// What it found in the prefix cache when it first ran.
    pub cached: Option<usize>,
    pub lookup: Lookup,
    pub proposal: Proposal,
    pub history: History,
    sampling: Sampling,
    stop_tokens: Vec<u32>,
    guide: Option<Box<dyn Guide>>,
    /// For the next token of the answer, once the guide has been asked.
    steering: Option<Steering>,
}

/// What repair must know of a request.
#[derive(Default)]
pub(super) struct History {
    /// For each phase, the last step that its KV or state came from.
    pub computed: [u64; 2],
    /// The step that drew its last token.
    pub released: u64,
    /// Incidents that have struck its steps since then.
    pub setbacks: u32,
    /// Up to this position it has steps to itself, having shared one that made a value that is not finite.
    pub alone_until: usize,
    /// Those that the client has not heard of.
    pub incidents: Vec<Incident>,
}

fn check(request: &Request, context: usize, vocab: usize) -> Result<(), RequestError> {
    let invalid = |problem: String| Err(RequestError::Invalid(problem));
    let Sampling { temperature, top_p, min_p, logprobs, .. } = request.sampling;
    if request.prompt.len() >= context {
        Err(RequestError::TooLong { prompt: request.prompt.len(), context })
    } else if request.prompt.is_empty() {
        invalid("the prompt is empty".into())
    } else if let Some(token) = request.prompt.iter().find(|&&token| token as usize >= vocab) {
        invalid(format!("token {token} is outside the model's vocabulary of {vocab}"))
    } else if request.max_tokens == Some(0) && !(request.score_prompt && request.prompt.len() > 1) {
        invalid("the answer must be allowed at least one token".into())
    } else if !(0.0..f32::INFINITY).contains(&temperature)
        || ![top_p, min_p].iter().all(|p| (0.0..=1.0).contains(p))
    {
        invalid("temperature must be zero or more, and top_p and min_p from 0 to 1".into())
    } else if logprobs.is_some_and(|count| usize::from(count) > MAX_TOP_LOGPROBS) {
        invalid(format!("at most {MAX_TOP_LOGPROBS} top log probabilities can be reported"))
    } else {
        Ok(())
    }
}

impl Job {
    pub fn new(id: RequestId, request: Request, context: usize, vocab: usize) -> Result<Self, RequestError> {
        check(&request, context, vocab)?;
        let Request { prompt: tokens, max_tokens, sampling, stop_tokens, guide, score_prompt, boundaries } =
            request;
        let (prompt, mut keys) = (tokens.len(), Vec::new());
        extend_keys(&mut keys, &tokens);
        Ok(Self {
            id,
            tokens,
            keys,
            prompt,
            prefilled: if score_prompt { 0 } else { prompt },
            told: if score_prompt { 1 } else { prompt },
            limit: prompt.saturating_add(max_tokens.unwrap_or(usize::MAX)),
            boundaries,
            cached: None,
            lookup: Lookup::default(),
            proposal: Proposal::default(),
            history: History::default(),
            sampling,
            stop_tokens,
            guide,
            steering: None,
        })
    }

    /// Then each token must be seen before the next is drawn.
    pub fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    /// Asks the guide about the next token of the answer, once.
    pub fn consult(&mut self, vocab: usize) -> Result<(), RequestError> {
        self.guide.take_if(|guide| self.steering.is_none() && guide.is_spent());
        if let Some(guide) = self.guide.as_mut().filter(|_| self.steering.is_none()) {
            let steering = guide.steer(&self.tokens[self.prompt..]).map_err(RequestError::Invalid)?;
            if !steering.fits(vocab) {
                let problem = "the request's constraints allow no token, or bias one outside the vocabulary";
                return Err(RequestError::Invalid(problem.into()));
            }
            self.steering = Some(steering);
        }
        Ok(())
    }

    /// How to draw the token at `position`.
    pub fn draw(&self, position: usize) -> Draw {
        let steering = match self.tokens.get(position) {
            Some(&token) => Steering { biases: Vec::new(), allowed: Allowed::Only(token) },
            None => self.steering.clone().unwrap_or_default(),
        };
        Draw { sampling: self.sampling, steering }
    }

    /// Takes the token at `told`, which step `step` drew.
    pub fn tell(&mut self, sampled: Sampled, step: u64, context: usize) -> Event {
        let answers = self.told == self.tokens.len();
        if answers {
            self.tokens.push(sampled.token);
            extend_keys(&mut self.keys, &self.tokens);
            self.steering = None;
        }
        self.told += 1;
        (self.history.released, self.history.setbacks) = (step, 0);
        let stopped = (answers && self.stop_tokens.contains(&sampled.token)).then_some(Finish::Stop);
        Event {
            sampled,
            finish: stopped.or((self.told >= self.limit.min(context)).then_some(Finish::Length)),
            cached_tokens: self.cached.unwrap_or(0),
            repairs: std::mem::take(&mut self.history.incidents),
        }
    }
}
