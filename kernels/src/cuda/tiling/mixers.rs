//! The constants of the kernels for attention and DeltaNet.

use tandem_model::Delta;
use tandem_step::{KvType, PAGE_TOKENS, PREFILL_ALIGNMENT};

use super::{Kernel, Target};
use crate::Heads;

pub const DELTA_CHUNK: usize = PREFILL_ALIGNMENT;
/// The sizes of the structures in `device/delta.cuh`, which checks them.
pub const STATE_BYTES: usize = 70_160;
pub const KEY_CHUNK_BYTES: usize = 8192;
pub const VALUE_CHUNK_BYTES: usize = 5248;

/// The plain kernel, the one for decode, and then those for prefill, in order.
pub fn delta(heads: Delta) -> [Kernel; 5] {
    let scan = Kernel::new("delta_scan", 160).shared(4 * (KEY_CHUNK_BYTES + VALUE_CHUNK_BYTES) + 272);
    let chunks = Kernel::new("delta_chunks", 32 * (2 + heads.value_heads / heads.key_heads));
    [
        Kernel::new("plain_delta", 128),
        Kernel::new("decode_delta", 512),
        chunks,
        scan,
        Kernel::new("delta_outputs", 256),
    ]
    .map(|kernel| {
        let kernel = kernel
            .with("KEY_HEADS", heads.key_heads)
            .with("VALUE_HEADS", heads.value_heads)
            .with("TILED", heads.tiled);
        kernel
            .with("STATE_BYTES", STATE_BYTES)
            .with("KEY_CHUNK_BYTES", KEY_CHUNK_BYTES)
            .with("VALUE_CHUNK_BYTES", VALUE_CHUNK_BYTES)
    })
}

/// The attention kernels for one shape.
pub struct Attention {
    pub prefill_heads: Kernel,
    pub prefill: Kernel,
    /// Queries in one block of `prefill`.
    pub block_queries: usize,
    pub decode: Kernel,
    pub merge: Kernel,
    pub splits: usize,
    /// For keys and values, for attending, and for merging.
    pub plain: [Kernel; 3],
}

/// What attention's kernels are compiled for.
#[derive(Clone, Copy)]
pub struct AttentionKind {
    pub heads: Heads,
    pub kv: KvType,
    pub rope_pairs: usize,
    pub scale: f32,
    pub gated: bool,
}

/// The bytes of one page's keys, or values, for one head.
pub fn cache_tile_bytes(heads: Heads, kv: KvType) -> usize {
    let size = heads.size.next_multiple_of(64);
    PAGE_TOKENS * if kv == KvType::F16 { 2 * size } else { size + 4 }
}

impl Target {
    /// The parts into which decode attention cuts a context.
    pub fn splits(&self, heads: Heads) -> usize {
        self.attention(AttentionKind { heads, kv: KvType::F16, rope_pairs: 0, scale: 1.0, gated: false })
            .splits
    }

    /// Likewise for plain attention, whose blocks are small.
    pub fn plain_splits(&self, heads: Heads) -> usize {
        (4 * self.processors / heads.kv).clamp(1, 64)
    }

    pub fn attention(
        &self,
        AttentionKind { heads, kv, rope_pairs, scale, gated }: AttentionKind,
    ) -> Attention {
        let row_bytes = 2 * heads.size.next_multiple_of(64);
        let page_bytes = 2 * PAGE_TOKENS * row_bytes;
        // Large heads need the registers of a whole processor.
        let most_blocks = if heads.size > 128 { 1 } else { 2 };
        let warps = if page_bytes + 128 * row_bytes <= self.shared_bytes { 8 } else { 4 };
        let prefill_shared = page_bytes + 16 * warps * row_bytes;
        let stages = if 2 * page_bytes + 32 * row_bytes <= self.shared_bytes { 2 } else { 1 };
        let partials = 16 * 16 * (heads.size + 2);
        let decode_shared = (stages * page_bytes).max(partials) + 32 * row_bytes;
        let resident = |shared| self.resident(shared).clamp(1, most_blocks);
        let splits = (resident(decode_shared) * self.processors / heads.kv).clamp(1, 64);
        let kernel = |name, threads| {
            let kernel =
                Kernel::new(name, threads).with("QUERY_HEADS", heads.queries).with("KV_HEADS", heads.kv);
            let (kernel, scale) = (kernel.with("GATED", gated), std::f64::consts::LOG2_E * f64::from(scale));
            kernel
                .with("HEAD_SIZE", heads.size)
                .with("ROPE_PAIRS", rope_pairs)
                .with("Q8", kv == KvType::Q8)
                .with("SCORE_SCALE", scale)
        };
        let plain = [("plain_heads", 32), ("plain_attention", 128), ("plain_merge", heads.size / 2)];
        let plain = plain.map(|(name, threads)| Kernel { plain: true, ..kernel(name, threads) });
        let kernel = |name, threads| kernel(name, threads).with("SPLITS", splits);
        Attention {
            plain,
            prefill_heads: kernel("prefill_heads", 256),
            prefill: kernel("prefill_attention", 32 * warps)
                .shared(prefill_shared)
                .with("WARPS", warps)
                .with("RESIDENT", if self.hopper { resident(prefill_shared) } else { 1 }),
            block_queries: 16 * warps,
            decode: kernel("decode_attention", 256)
                .shared(decode_shared)
                .with("STAGES", stages)
                .with("RESIDENT", resident(decode_shared)),
            merge: kernel("merge_splits", heads.size / 2),
            splits,
        }
    }
}
