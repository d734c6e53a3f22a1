//! What `GET /status` and `tandem status` report.

use serde::{Deserialize, Serialize};

use crate::StageStatus;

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
    /// The latest, oldest first.
    pub incidents: Vec<Incident>,
}

/// Something that went wrong, and what was done about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// Counted from one since the start.
    pub number: u64,
    /// Seconds since 1970.
    pub time: u64,
    /// One word, as in the label of `tandem_incidents_total`.
    pub kind: String,
    pub worker: String,
    pub device: String,
    pub layer: Option<usize>,
    /// The operation or the tensor, or empty.
    pub operation: String,
    pub position: Option<usize>,
    pub cause: String,
    pub repair: String,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub running: usize,
    pub queued: usize,
    pub pages_used: usize,
    pub pages: usize,
}
