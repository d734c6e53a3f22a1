//! A worker: one device that runs the stage which its coordinator assigns.

mod drafter;
mod pass;
mod ranks;
mod remote;
mod session;
mod stage;

pub use drafter::Drafter;
pub use pass::build_program;
pub use remote::{Cache, join};
pub use session::{Fetch, Weights, Worker};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kernels(#[from] tandem_kernels::Error),
    #[error(transparent)]
    Model(#[from] tandem_model::Error),
    #[error(transparent)]
    Link(#[from] tandem_transport::LinkError),
    #[error(transparent)]
    Dial(#[from] tandem_transport::DialError),
    #[error("cannot fetch tensor {name}: {cause}")]
    Fetch { name: String, cause: String },
    #[error("the coordinator refused this worker: {0}")]
    Refused(String),
    #[error("{0}")]
    Other(String),
}
