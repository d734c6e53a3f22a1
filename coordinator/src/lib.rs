//! Forms a cluster from workers and runs requests over it. It speaks in tokens, never in text.
//!
//! `machine`, with the `planner` and the `scheduler`, does no I/O and keeps no clock. `driver` and `door` are its shell.

mod assignment;
mod door;
mod driver;
mod forecast;
mod handle;
mod machine;
mod members;
mod meters;
mod planner;
mod scheduler;
mod settings;
#[cfg(test)]
mod simulation;
mod status;

pub use assignment::StageStatus;
pub use door::Door;
pub use driver::{StartError, start};
pub use forecast::{Forecast, forecast};
pub use handle::{Command, Coordinator, Event, Finish, Generation, Guide, Request, RequestError};
pub use planner::{PlanError, Split};
pub use scheduler::SLOTS;
pub use settings::Settings;
pub use status::{Incident, LinkStatus, Load, Quarantine, Speed, State, Status, Totals};
