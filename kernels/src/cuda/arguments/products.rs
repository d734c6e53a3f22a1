//! The arguments of the kernels that read weights.

use bytemuck::{Pod, Zeroable};

use super::{Address, arguments};

arguments! {
    Operand { values: Address, pitch: u32, unused: u32 }
    Normed { values: Address, weight: Address, gather: Address, alarm: Address, epsilon: f32, columns: u32 }
    Segment {
        tiles: Address, sums: Address, strips: u32, strip_chunks: u32, unit: f32, first_output: u32, first_share: u32,
        shares: u32
    }
    Product {
        segments: [Segment; 4], rows: Address, ledger: Address, normed: Normed, input: Operand, gated: Operand,
        buffer: Address, bias: Address, buffer_pitch: u32, group_rows: u32, groups: Address, batons: Address,
        launch: u32, logits_pitch: u32, logits: Address
    }
    Group { expert: u32, first: u32, end: u32 }
    Placed { expert: u32, weight: f32, rank: u32 }
    Dispatch {
        normed: Normed, gathered: Operand, logits: Address, placed: Address, counts: Address, starts: Address,
        groups: Address, group_counts: Address, results: Address, residual: Address, logits_pitch: u32,
        rows: u32, first_set_experts: u32, group_rows: [u32; 2], most_groups: u32
    }
    Normalize { normed: Normed, output: Operand, rows: Address }
    Embed {
        step: Address, last_sampled: Address, table: Segment, ledger: Address, output: Address, scale: f32,
        unused: u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Store,
    Accumulate,
    Swiglu,
    Silu,
    Multiply,
}
