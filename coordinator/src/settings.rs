//! What the user asks of a coordinator.

use tandem_step::{KvType, Verify};

use crate::Split;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The model's name, for the status.
    pub name: String,
    pub split: Split,
    /// With [`Split::Tensor`], the devices of each stage. If absent, all make one stage.
    pub ranks: Option<usize>,
    /// Requests that run at one time. If absent, the planner chooses.
    pub slots: Option<usize>,
    pub kv: KvType,
    pub verify: Verify,
    /// Guess tokens ahead, where that pays.
    pub speculate: bool,
    /// The most that fits, if absent.
    pub context: Option<usize>,
    /// Without `context`, take no more than this.
    pub most_context: Option<usize>,
    /// Without `context`, take a slower plan if only that holds this many.
    pub wanted_context: usize,
    /// KV pages beyond those of one context, so that several long requests can run at once.
    pub extra_pages: usize,
    /// Never quarantine a device. For tests that inject many faults.
    pub keep_failing_devices: bool,
    /// Workers in this process.
    pub local_workers: usize,
    /// Remote workers to wait for. If absent, as many as it takes for the model to fit.
    pub remote_workers: Option<usize>,
}
