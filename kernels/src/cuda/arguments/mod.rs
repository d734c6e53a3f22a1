//! The kernels' arguments. Each structure has its twin, with the comments, in `device/`.

mod products;

use bytemuck::{Pod, Zeroable};
pub(super) use products::*;

use super::driver::Address;

pub(super) const MAX_RANKS: usize = 8;

macro_rules! arguments {
    ($($name:ident { $($field:ident: $kind:ty),* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        pub struct $name { $(pub $field: $kind),* }
    )*};
}
pub(super) use arguments;

arguments! {
    Delta {
        step: Address, input: Address, taps: Address, rate: Address, bias: Address, norm: Address,
        states: Address, ledger: Address, key_chunks: Address, value_chunks: Address, results: Address,
        output: Operand, pitch: u32, epsilon: f32, slot_states: u32, prefill: u32
    }
    Turns { step: Address, frequencies: Address, turns: Address, pairs: u32, magnitude: f32 }
    Attention {
        step: Address, qkv: Address, turns: Address, query_norm: Address, key_norm: Address, cache: Address,
        cache_sums: Address, ledger: Address, queries: Address, partials: Address, output: Operand,
        qkv_pitch: u32, query_epsilon: f32, key_epsilon: f32, prefill: u32, splits: u32, audited_row: u32,
        audited_head: u32, unused: u32, audit: Address
    }
    Slice { likeliest: u64, luckiest: u64, total: f32, tempered_total: f32, logits_sum: u32, unused: u32 }
    Sample {
        step: Address, logits: Address, unsteered: Address, slices: Address, candidates: Address,
        last_sampled: Address, vocab: u32, pitch: u32
    }
    Record {
        to: Address, from: Address, operand: Operand, placed: Address, starts: Address, row: u32, rows: u32,
        pitch: u32, first: u32, width: u32, prefill: u32
    }
    Tally { step: Address, values: Address, sum: Address, alarm: Address, width: u32, pitch: u32 }
    Exchange {
        step: Address, to: [Address; MAX_RANKS], from: [Address; MAX_RANKS], second_half: u64, rows_start: u64,
        values: Address, last: Address, sum: Address, alarm: Address, gave_up: Address, rank: u32, ranks: u32,
        pitch: u32, width: u32, index: u32, stages: u32, shares: [u32; MAX_RANKS], logits: Address,
        logits_pitch: u32, impatient: u32
    }
    Entry { vector: Address, chunks: u32, sum: u32 }
    Verdict { step: Address, entries: Address, ledger: Address }
}
