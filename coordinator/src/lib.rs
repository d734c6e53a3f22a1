//! Forms a cluster from workers and runs requests over it. It speaks in tokens, never in text.

mod handle;
mod status;

pub use handle::{Command, Coordinator, Event, Finish, Generation, Request, RequestError};
pub use status::{Load, StageStatus, State, Status};
