//! Forms a cluster from workers and runs requests over it. It speaks in tokens, never in text.
//!
//! `planner` and `scheduler` do no I/O and keep no clock. The other modules are the shell around them.

mod assignment;
mod door;
mod driver;
mod handle;
mod members;
mod planner;
mod scheduler;
mod serving;
mod status;

pub use assignment::StageStatus;
pub use door::Door;
pub use driver::{Settings, StartError, start};
pub use handle::{Command, Coordinator, Event, Finish, Generation, Guide, Request, RequestError};
pub use planner::{PlanError, Split};
pub use scheduler::SLOTS;
pub use status::{Incident, Load, State, Status};
