//! Whole clusters of real `tandem` processes, on loopback.

mod check;
mod failover;
mod planning;
mod process;
mod refusals;
mod scheduling;
mod server;
mod serving;
mod shapes;
mod soak;
mod split;
mod tiny;
mod transformers;

use process::skip;
