//! What this backend's memory comes to, for the planner. A test of the cluster holds it to what is allocated.

use tandem_model::{Delta, Format, Scratch, Sizes};

use super::Cpu;
use super::activations::Term;
use super::formats::{GROUP, Layout, on_format};
use super::panels::PANEL_ROWS;

impl Cpu {
    pub(crate) fn sizes() -> Sizes {
        let weight = |&format: &Format| {
            (format, on_format!(format, L => L::BYTES) as f64 / format.block_values() as f64)
        };
        Sizes {
            weights: Format::ALL.iter().map(weight).collect(),
            padding: [PANEL_ROWS, 1],
            head_padding: 1,
            head_sums: 4,
            state: [0, 4 * (Delta::TAPS - 1)],
            scratch: Scratch {
                residual: 4.0,
                sum: [4.0, 0.0],
                operand: 4.0,
                input: [4.0, (2 * size_of::<Term>()) as f64 / GROUP as f64],
                query: 4.0,
                key: 8.0,
                value: 4.0,
                expert: [4.0, 4.0],
                expert_rows: 0.0,
                logit: [4.0, 4.0, 0.0],
                decode_query: 4.0 * 36.0,
                fixed: f64::from(1 << 18),
            },
        }
    }
}
