use tandem_proto::inference::{CONTEXT_TOKENS, PARAMETER, PROMPT_TOKENS};
use tonic::Code;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address, key or certificate cannot be used, or nothing answers there.
    #[error("cannot connect to {address}: {cause}")]
    Connect {
        /// As it was given.
        address: String,
        /// What went wrong.
        cause: String,
    },
    /// The request is wrong, and will be if it is sent again.
    #[error("{message}")]
    Invalid {
        /// The field that is at fault, if one is.
        parameter: Option<String>,
        /// What is wrong with it.
        message: String,
    },
    /// The prompt leaves no room for an answer.
    #[error("the prompt has {prompt} tokens, but the context holds {context}, the answer included")]
    TooLong {
        /// Its tokens.
        prompt: usize,
        /// The most tokens of prompt and answer.
        context: usize,
    },
    /// The API key is missing or wrong, or the server takes only its own machine's calls.
    #[error("{0}")]
    Denied(String),
    /// The queue is full. The call may be tried again.
    #[error("{0}")]
    Busy(String),
    /// The server is unreachable, not ready or shutting down. The call may be tried again.
    #[error("{0}")]
    Unavailable(String),
    /// The time of [`crate::Client::with_timeout`] has passed.
    #[error("the deadline has passed")]
    DeadlineExceeded,
    /// The tokens that arrived are not those that the server says it sent.
    #[error("the answer's tokens do not match its digest")]
    Corrupt,
    /// The request was accepted and then failed, or the connection broke.
    #[error("{0}")]
    Failed(String),
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        let trailer = |name| status.metadata().get(name)?.to_str().ok();
        let count = |name| trailer(name)?.parse().ok();
        let message = status.message().into();
        match (status.code(), count(PROMPT_TOKENS).zip(count(CONTEXT_TOKENS))) {
            (Code::OutOfRange, Some((prompt, context))) => Self::TooLong { prompt, context },
            (Code::InvalidArgument | Code::OutOfRange, _) => {
                Self::Invalid { parameter: trailer(PARAMETER).map(String::from), message }
            }
            (Code::Unauthenticated | Code::PermissionDenied, _) => Self::Denied(message),
            (Code::ResourceExhausted, _) => Self::Busy(message),
            (Code::Unavailable, _) => Self::Unavailable(message),
            (Code::DeadlineExceeded, _) => Self::DeadlineExceeded,
            _ => Self::Failed(message),
        }
    }
}
