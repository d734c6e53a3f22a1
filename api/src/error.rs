use tandem_coordinator::RequestError;

/// Why a request was refused, or why its answer broke off.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{parameter}: {problem}")]
    Invalid { parameter: String, problem: String },
    #[error(transparent)]
    Cluster(#[from] RequestError),
}

impl Error {
    pub(crate) fn invalid(parameter: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { parameter: parameter.into(), problem: problem.to_string() }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(cause: tokio::task::JoinError) -> Self {
        RequestError::Failed(format!("the request could not be prepared: {cause}")).into()
    }
}
