//! Drives the production state machine against fake workers, in virtual time.

mod client;
mod scenes;
mod schedules;
mod toy;
mod world;
