// Flash attention for generated tokens, split over the context so that the whole device reads the cache.
//
// A block takes one row, one key-value head with its group of queries, and every SPLITS-th page, which it
// starts to fetch before the kernel ahead has ended. Tokens of this step are not read from the cache: the
// block makes them from the projections, and caches its own row's. Four warps take 16 tokens of a page each.
#include "attention.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, SCORING = PAGE_TOKENS / 16;

struct Shared {
    union {
        uint4 tiles[STAGES][2][TILE_CHUNKS];
        float2 partials[SCORING][GROUP][HEAD_SIZE / 2 + 1];
    };
    uint4 queries[HEAD_SLABS * 16 * 8];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    decode_attention(const __grid_constant__ Attention job) {
    Shared& shared = shared_memory<Shared>();
    const int kv_head = blockIdx.x, split = blockIdx.y, row = blockIdx.z, own = warp();
    if (row >= job.step->rows) return;
    const Sequence sequence = job.step->sequence_of(row);
    const int length = position_of(sequence, row) + 1;
    constexpr int STRIDE = SPLITS * PAGE_TOKENS;
    if (split * PAGE_TOKENS >= length) return;
    const u32* pages = job.step->pages(sequence);

    // The checksum of one token of the tiles that were fetched last; it is not needed until the next fetch.
    u32 balance = 0, expected = 0;
    auto fetch = [&](int start, int stage) {
        if (start < length) {
            u32 page = pages[start / PAGE_TOKENS];
            int cached = sequence.start - start;
            UNROLL for (int kind = 0; kind < 2; kind++) {
                fetch_tile<THREADS>(shared.tiles[stage][kind], job.tile(page, kv_head, kind), cached);
            }
            balance -= expected;
            bool has_token = threadIdx.x < 2 * PAGE_TOKENS && int(threadIdx.x % PAGE_TOKENS) < cached;
            expected = has_token ? job.tile_sums(page, kv_head, KEYS)[threadIdx.x] : 0;
        }
        commit_copies();
    };
    UNROLL for (int stage = 0; stage < STAGES; stage++) fetch(split * PAGE_TOKENS + stage * STRIDE, stage);
    const u32 own_page = pages[(length - 1) / PAGE_TOKENS];
    for (int chunk = threadIdx.x; chunk < HEAD_SLABS * 16 * 8; chunk += THREADS) shared.queries[chunk] = {};

    Flash flash;
    int stage = 0, queries = GROUP;
    for (int start = split * PAGE_TOKENS; start < length; start += STRIDE, queries = 0) {
        auto& tiles = shared.tiles[stage];
        await_copies<STAGES - 1>();
        UNROLL for (auto& tile : tiles) balance += unpack_tile<THREADS>(tile);
        __syncthreads();
        const int first_new = max(start, sequence.start),
                  heads = queries + 2 * max(0, min(length, start + PAGE_TOKENS) - first_new);
        if (heads > 0) {
            await_inputs();
            for (int index = own; index < heads; index += WARPS) {
                int kind = (index - queries) % 2, position = first_new + (index - queries) / 2;
                bool query = index < queries;
                Head head(job, query ? row : row - (length - 1 - position),
                          query ? kv_head * GROUP + index : QUERY_HEADS + kind * KV_HEADS + kv_head);
                if (query) {
                    head.write<16>(shared.queries, index);
                } else {
                    head.cache(job, own_page, kv_head, kind, position - start, position == length - 1);
                    head.write<PAGE_TOKENS>(tiles[kind], position - start);
                }
            }
            __syncthreads();
        }
        if (own < SCORING) {
            float scores[8] = {};
            uint4 weights[1];
            int visible = length - start - own * 16;
            Flash::score<16, 16>(shared.queries, 0, tiles[KEYS], own * 16, scores);
            flash.weigh<16>(scores, {visible, visible}, weights);
            flash.gather<16>(weights, tiles[VALUES], own * 16);
        }
        __syncthreads();
        fetch(start + STAGES * STRIDE, stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    UNROLL for (int half = 0; half < (GROUP + 7) / 8; half++) {
        float total = across_lanes(flash.total[half], Add(), 4);
        if (own >= SCORING || half * 8 + lane() / 4 >= GROUP) continue;
        float2* partial = shared.partials[own][half * 8 + lane() / 4];
        UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk++) {
            partial[chunk * 4 + lane() % 4] = {flash.values[chunk * 4 + half * 2],
                                               flash.values[chunk * 4 + half * 2 + 1]};
        }
        if (lane() % 4 == 0) partial[HEAD_SIZE / 2] = {flash.most[half], total};
    }
    __syncthreads();
    for (int index = threadIdx.x; index < GROUP * HEAD_SIZE / 2; index += THREADS) {
        int query = index / (HEAD_SIZE / 2), pair = index % (HEAD_SIZE / 2);
        Merged merged;
        UNROLL for (auto& partial : shared.partials) {
            merged.add(partial[query][pair], partial[query][HEAD_SIZE / 2]);
        }
        float2* partial = reinterpret_cast<float2*>(partial_of(job, row, kv_head * GROUP + query, split));
        partial[pair] = merged.values;
        if (pair == 0) partial[HEAD_SIZE / 2] = {merged.most, merged.total};
    }
    settle(job.ledger, balance - expected);
}
