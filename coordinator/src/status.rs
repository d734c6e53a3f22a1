//! What `GET /status` and `tandem status` report.

use std::fmt;

use serde::{Deserialize, Serialize};
use tandem_step::Verify;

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
    /// Sentences that say why the plan is as it is.
    #[serde(default)]
    pub reasons: Vec<String>,
    pub quarantined: Vec<Quarantine>,
    pub links: Vec<LinkStatus>,
    pub verify: Verify,
    pub load: Load,
    pub speed: Speed,
    pub totals: Totals,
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
    /// Both are empty if no one worker is to blame.
    pub worker: String,
    pub device: String,
    pub layer: Option<usize>,
    /// The operation or the tensor, or empty.
    pub operation: String,
    pub position: Option<usize>,
    pub cause: String,
    pub repair: String,
}

impl fmt::Display for Incident {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if !self.worker.is_empty() {
            write!(out, "on worker {} ({}), ", self.worker, self.device)?;
        }
        self.layer.map_or(Ok(()), |layer| write!(out, "in layer {layer}, "))?;
        self.position.map_or(Ok(()), |position| write!(out, "at position {position}, "))?;
        out.write_str(&self.cause)
    }
}

/// A worker that is left out of plans, as its device keeps failing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quarantine {
    pub worker: String,
    pub cause: String,
    /// Seconds since 1970.
    pub until: u64,
}

/// Between a remote worker and the coordinator, as measured when it joined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkStatus {
    pub worker: String,
    /// Seconds, one way.
    pub latency: f64,
    /// Bytes a second.
    pub bandwidth: f64,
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
    /// The most requests that run at one time.
    pub slots: usize,
    /// By running requests.
    pub pages_used: usize,
    /// In the prefix cache, whether used or not.
    pub pages_cached: usize,
    pub pages: usize,
    pub snapshots_cached: usize,
    pub snapshots: usize,
}

/// Over the last five seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    pub prefill_tok_s: f64,
    pub decode_tok_s: f64,
}

/// Since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    /// Those that were computed, replays included.
    pub prompt_tokens: u64,
    /// Those that came from the prefix cache instead.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub guessed_tokens: u64,
    pub accepted_tokens: u64,
    /// A step counts once for each request that had guesses in it.
    pub guessing_steps: u64,
    pub preemptions: u64,
}

impl Totals {
    /// The tokens that a step with guesses yields.
    pub fn acceptance_length(&self) -> f64 {
        1.0 + self.accepted_tokens as f64 / self.guessing_steps.max(1) as f64
    }
}
