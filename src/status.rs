//! `tandem status`

use indicatif::HumanBytes;
use tandem_coordinator::{StageStatus, Status};

/// One line for each stage.
pub fn plan(status: &Status) -> String {
    let line = |StageStatus { worker, device, layers, weight_bytes, kv_bytes, .. }: &StageStatus| {
        let (weights, kv) = (HumanBytes(*weight_bytes), HumanBytes(*kv_bytes));
        format!(
            "layers {}-{} on {worker}, {device}: {weights} of weights, {kv} of KV\n",
            layers.start,
            layers.end - 1
        )
    };
    status.stages.iter().map(line).collect()
}
