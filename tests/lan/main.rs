//! Clusters of real `tandem` processes on a simulated LAN, and what their workers keep on disk.
#![cfg(target_os = "linux")]

mod cache;
mod cluster;
mod deploy;
mod discovery;
mod faults;
mod network;
#[allow(dead_code)]
#[path = "../cluster/process.rs"]
mod process;
#[allow(dead_code)]
#[path = "../cluster/server.rs"]
mod server;
mod speculation;
mod speed;
#[allow(dead_code)]
#[path = "../cluster/tiny.rs"]
mod tiny;

use process::skip;
