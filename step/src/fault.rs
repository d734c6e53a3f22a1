use serde::{Deserialize, Serialize};

/// Why a step's result must not be used. A step with no fault has a clean verdict.
///
/// Each names its site: the tensor or the operation, as in `blk.3.attn`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("the weights {0} do not match their checksum")]
    Weights(String),
    #[error("the KV cache {0} does not match its checksums")]
    Cache(String),
    #[error("the recurrent state {0} does not match its checksums")]
    State(String),
    #[error("the activations that reached the device are not those that the last one made")]
    Activations,
    #[error("{0} computed a value that is not finite")]
    NotFinite(String),
    #[error("the ranks disagree on the sum {0}")]
    Sum(String),
    /// The worker has put the plain kernel in its place, unless this was the plain one.
    #[error("the kernel {kernel} failed an audit of {site} at position {position}, by {:.1}%", 100.0 * error)]
    Kernel {
        kernel: String,
        site: String,
        position: u32,
        /// Relative to the right result.
        error: f32,
        /// The steps before this one that may have used the kernel since it last passed.
        suspect_steps: u64,
    },
}

impl Fault {
    pub fn site(&self) -> &str {
        match self {
            Self::Weights(site) | Self::Cache(site) | Self::State(site) | Self::NotFinite(site) => site,
            Self::Sum(site) | Self::Kernel { site, .. } => site,
            Self::Activations => "input",
        }
    }
}
