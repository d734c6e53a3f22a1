//! What `GET /status` and `tandem status` report.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub model: String,
    pub state: State,
    /// Why the cluster is not ready, or empty.
    pub detail: String,
    /// The most tokens in one request, prompt and answer together. Zero until there is a plan.
    pub context: usize,
    pub stages: Vec<StageStatus>,
    /// Workers that have joined and hold no layers.
    pub spare: Vec<String>,
    pub load: Load,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Too few workers have joined.
    #[default]
    Waiting,
    Loading,
    Ready,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageStatus {
    pub worker: String,
    pub device: String,
    pub layers: Range<usize>,
    pub weight_bytes: u64,
    pub loaded_bytes: u64,
    pub kv_bytes: u64,
    /// The kernels that the device runs, as it reported them.
    pub kernels: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub running: usize,
    pub queued: usize,
    pub pages_used: usize,
    pub pages: usize,
}
