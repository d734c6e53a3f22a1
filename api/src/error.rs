use tandem_coordinator::RequestError;
use tokio::sync::Semaphore;

/// Each piece of slow work may take many times a body's memory, so only this many run at once.
static ASIDE: Semaphore = Semaphore::const_new(16);

/// Why a request was refused, or why its answer broke off.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Unless a protocol has renamed it, the parameter has OpenAI's name.
    #[error("{parameter}: {problem}")]
    Invalid { parameter: String, problem: String },
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error(transparent)]
    Cluster(#[from] RequestError),
}

impl Error {
    pub(crate) fn invalid(parameter: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { parameter: parameter.into(), problem: problem.to_string() }
    }

    /// With a protocol's own name for the parameter. Each pair is OpenAI's name, then the protocol's.
    pub(crate) fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        if let Self::Invalid { parameter, .. } = &mut self
            && let Some(&(_, name)) = names.iter().find(|(name, _)| name == parameter)
        {
            *parameter = name.into();
        }
        self
    }
}

pub(crate) fn ensure(holds: bool, parameter: &str, problem: impl ToString) -> Result<(), Error> {
    holds.ok_or_else(|| Error::invalid(parameter, problem))
}

/// Does slow work where it holds up no stream.
pub(crate) async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let failed = |cause| RequestError::Failed(format!("the request could not be prepared: {cause}"));
    let turn = ASIDE.acquire().await;
    let work = move || {
        let _turn = turn;
        work()
    };
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}
