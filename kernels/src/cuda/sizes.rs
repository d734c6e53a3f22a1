//! What this backend's memory and speed come to on a card, for the planner.

use tandem_model::{Delta, Format, Scratch, Sizes};

use super::packing::{SPAN_COLUMNS, STRIP_ROWS, TILE_COLUMNS, device_format, tile_bytes};
use super::tiling::{DELTA_CHUNK, KEY_CHUNK_BYTES, STATE_BYTES, VALUE_CHUNK_BYTES};
use super::{Cuda, RESERVE};
use crate::Probe;

impl Cuda {
    /// A card of compute capability `architecture`, as in 86, which need not be present.
    pub fn describe(architecture: u32, processors: usize, free_memory: u64, bandwidth: f64) -> Probe {
        // Operations a second on one processor. Only Hopper's was measured, and the others follow data sheets.
        let (rate, prefill_rows) = match architecture {
            ..80 => (0.13e12, 256),
            // Enough jobs to keep each processor busy to the end, and enough rows for each expert.
            90 => (4.05e12, 4096),
            _ => (0.7e12, 1024),
        };
        Probe {
            description: String::new(),
            memory_pool: String::new(),
            hardware: String::new(),
            part: 1.0,
            free_memory,
            reserve: RESERVE,
            bandwidth,
            compute: rate * processors as f64,
            // Through pinned host memory.
            bus: (3e-6, 6e9),
            prefill_rows,
            sizes: sizes(),
        }
    }
}

fn sizes() -> Sizes {
    let weight = |&format: &Format| {
        (format, tile_bytes(device_format(format)) as f64 / (STRIP_ROWS * TILE_COLUMNS) as f64)
    };
    let chunked = |bytes: usize| bytes as f64 / (DELTA_CHUNK * Delta::HEAD_DIM) as f64;
    Sizes {
        weights: Format::ALL.iter().map(weight).collect(),
        padding: [STRIP_ROWS, SPAN_COLUMNS],
        head_padding: 64,
        head_sums: 8,
        state: [STATE_BYTES - 4 * Delta::HEAD_DIM.pow(2), 0],
        scratch: Scratch {
            residual: 4.0 + 2.0,
            sum: [4.0, 2.0 * 4.0],
            operand: 2.0,
            input: [0.0; 2],
            query: 2.0,
            key: chunked(KEY_CHUNK_BYTES),
            value: chunked(VALUE_CHUNK_BYTES) + 4.0,
            expert: [2.0 + 4.0, 2.0],
            expert_rows: 8.0,
            logit: [4.0, 0.0, 16.0],
            decode_query: 4.0 * 32.0,
            fixed: f64::from(8 << 20),
        },
    }
}
