// Causal flash attention for prompts.
//
// A block takes one key-value head and WARPS * 16 of its queries, counted through the group's heads and then
// through a sequence's rows, and walks the pages in order. Values are fetched while keys are scored, and the
// next keys while values are gathered. A sequence's last block reads all of its cache, and checks it.
#include "attention.cuh"
#if HOPPER
#include "hopper.cuh"
#endif

constexpr int QUERIES = WARPS * 16, THREADS = WARPS * 32;

struct Shared {
    uint4 queries[HEAD_SLABS * QUERIES * 8];
    uint4 tiles[2][TILE_CHUNKS];
};

// Returns the sum of what this thread fetched, if `checks`.
INLINE u32 await_tile(uint4* tile, bool checks) {
    await_copies<0>();
    u32 sum = Q8 || checks ? unpack_tile<THREADS>(tile) : 0;
#if HOPPER
    publish_shared();
#endif
    __syncthreads();
    return sum;
}

INLINE void score(const Shared& shared, float (&scores)[32]) {
#if HOPPER
    u64 queries = slab_descriptor(shared.queries + warp() / 4 * 64 * 8),
        keys = slab_descriptor(shared.tiles[KEYS]);
    pin(scores);
    begin_wgmma();
    UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk += 2) {
        wgmma(scores, queries + tile_chunk<QUERIES>(0, chunk), keys + tile_chunk<PAGE_TOKENS>(0, chunk));
    }
    finish_wgmma();
    pin(scores);
#else
    Flash::score<PAGE_TOKENS, QUERIES>(shared.queries, warp() * 16, shared.tiles[KEYS], 0, scores);
#endif
}

INLINE void gather(const Shared& shared, uint4 (&weights)[4], Flash& flash) {
#if HOPPER
    u64 tile = slab_descriptor(shared.tiles[VALUES]);
    pin(weights), pin(flash.values);
    begin_wgmma();
    UNROLL for (int key = 0; key < PAGE_TOKENS; key += 16) {
        UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) {
            wgmma<64, true>(flash.values + slab * 32, weights[key / 16],
                            tile + tile_chunk<PAGE_TOKENS>(key, slab * 8));
        }
    }
    finish_wgmma();
    pin(weights), pin(flash.values);
#else
    flash.gather<PAGE_TOKENS>(weights, shared.tiles[VALUES], 0);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    prefill_attention(const __grid_constant__ Attention job) {
    Shared& shared = shared_memory<Shared>();
    // The longest walks start first.
    int kv_head = blockIdx.x, first = (gridDim.y - 1 - blockIdx.y) * QUERIES, count = 0;
    Sequence sequence;
    for (int index = 0; first >= count; index++) {
        first -= (count + QUERIES - 1) / QUERIES * QUERIES;
        sequence = job.step->sequences[index];
        count = sequence.rows * GROUP;
    }
    const u32* pages = job.step->pages(sequence);
    const int length = sequence.start + (min(first + QUERIES, count) - 1) / GROUP + 1;
    const bool checks = CHECKED && first + QUERIES >= count;
    auto fetch = [&](int start, int kind) {
        fetch_tile<THREADS>(shared.tiles[kind], job.tile(pages[start / PAGE_TOKENS], kv_head, kind),
                            length - start);
        commit_copies();
    };
    u32 balance = 0;
    auto check = [&](int start, int kind) {
        bool has_token = checks && threadIdx.x < min(PAGE_TOKENS, length - start);
        if (has_token) balance -= job.tile_sums(pages[start / PAGE_TOKENS], kv_head, kind)[threadIdx.x];
    };

    await_inputs();
    for (int index = threadIdx.x; index < QUERIES * HEAD_SLABS * 8; index += THREADS) {
        int own = index / (HEAD_SLABS * 8), chunk = index % (HEAD_SLABS * 8),
            query = min(first + own, count - 1);
        u64 head = u64(sequence.first_row + query / GROUP) * QUERY_HEADS + kv_head * GROUP + query % GROUP;
        copy_async(shared.queries + tile_chunk<QUERIES>(own, chunk),
                   job.queries + (head * HEAD_SLABS * 8 + chunk) * 4);
    }
    fetch(0, KEYS);

    const int query = first + warp() * 16 + lane() / 4;
    const int2 ends = {sequence.start + query / GROUP + 1, sequence.start + (query + 8) / GROUP + 1};
    Flash flash;
    for (int start = 0; start < length; start += PAGE_TOKENS) {
        balance += await_tile(shared.tiles[KEYS], checks);
        fetch(start, VALUES);
        check(start, KEYS);
        float scores[32] = {};
        score(shared, scores);
        uint4 weights[4];
        flash.weigh<PAGE_TOKENS>(scores, {ends.x - start, ends.y - start}, weights);
        balance += await_tile(shared.tiles[VALUES], checks);
        if (start + PAGE_TOKENS < length) fetch(start + PAGE_TOKENS, KEYS);
        check(start, VALUES);
        gather(shared, weights, flash);
    }
    if (checks) settle(job.ledger, balance);

    UNROLL for (int half = 0; half < 2; half++) {
        float scale = __frcp_rn(across_lanes(flash.total[half], Add(), 4));
        int own = query + 8 * half, column = (kv_head * GROUP + own % GROUP) * HEAD_SIZE + lane() % 4 * 2;
        if (own >= count) continue;
        int row = sequence.first_row + own / GROUP;
        float2 gates[HEAD_SIZE / 8];
        UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk++) {
            gates[chunk] = job.gates(row, column + chunk * 8);
        }
        UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk++) {
            const float* pair = flash.values + chunk * 4 + half * 2;
            job.write<true>(row, column + chunk * 8, {pair[0], pair[1]}, scale, gates[chunk]);
        }
    }
}
