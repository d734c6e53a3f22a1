//! The kernels' arguments. Each structure has its twin, with the comments, in `device/`.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;

macro_rules! arguments {
    ($($name:ident { $($field:ident: $kind:ty),* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        pub(super) struct $name { $(pub $field: $kind),* }
    )*};
}
pub(super) use arguments;

arguments! {
    Operand { values: Address, pitch: u32, unused: u32 }
    Normed { values: Address, weight: Address, gather: Address, epsilon: f32, columns: u32 }
    Segment { tiles: Address, sums: Address, strips: u32, first_output: u32, first_share: u32, shares: u32 }
    Product {
        segments: [Segment; 4], rows: Address, ledger: Address, normed: Normed, input: Operand, gated: Operand,
        buffer: Address, bias: Address, buffer_pitch: u32, group_rows: u32, groups: Address, batons: Address,
        launch: u32, logits_pitch: u32, logits: Address, first_choice: u32, first_expert: u32,
        expert_strips: u32, unused: u32
    }
    Group { expert: u32, first: u32, end: u32 }
    Placed { expert: u32, weight: f32, rank: u32 }
    Dispatch {
        normed: Normed, gathered: Operand, logits: Address, placed: Address, counts: Address, starts: Address,
        groups: Address, group_counts: Address, results: Address, residual: Address, logits_pitch: u32,
        rows: u32, first_set_experts: u32, group_rows: [u32; 2], most_groups: u32
    }
    Delta {
        step: Address, input: Address, taps: Address, rate: Address, bias: Address, norm: Address,
        states: Address, ledger: Address, key_chunks: Address, value_chunks: Address, results: Address,
        output: Operand, pitch: u32, epsilon: f32
    }
    Normalize { normed: Normed, output: Operand, rows: Address }
    Embed {
        step: Address, last_sampled: Address, tiles: Address, sums: Address, ledger: Address, output: Address,
        scale: f32, unused: u32
    }
    Turns { step: Address, frequencies: Address, turns: Address, pairs: u32, magnitude: f32 }
    Attention {
        step: Address, qkv: Address, turns: Address, query_norm: Address, key_norm: Address, cache: Address,
        cache_sums: Address, ledger: Address, queries: Address, partials: Address, output: Operand,
        qkv_pitch: u32,
        query_epsilon: f32, key_epsilon: f32, unused: u32
    }
    Slice { likeliest: u64, luckiest: u64, total: f32, tempered_total: f32, logits_sum: u32, unused: u32 }
    Sample {
        step: Address, logits: Address, slices: Address, candidates: Address, last_sampled: Address, vocab: u32, pitch: u32
    }
    Entry { vector: Address, chunks: u32, sum: u32 }
    Verdict { step: Address, entries: Address, ledger: Address }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Store,
    Accumulate,
    Swiglu,
    Silu,
    Multiply,
}
