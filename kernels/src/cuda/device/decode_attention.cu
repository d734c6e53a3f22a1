// Flash attention for generated tokens, split over the context so that the whole device reads the cache.
//
// A block takes a few rows of one sequence, one key-value head with its group of queries, and every SPLITS-th
// page, which it starts to fetch before the kernel ahead has ended. Tokens of this step are not read from the
// cache: the block makes them from the projections, and caches its own rows'. Each of two teams has up to 16
// of the queries, and a team's four warps take 16 tokens of a page each.
#include "attention.cuh"

constexpr int WARPS = 8, THREADS = WARPS * 32, SCORING = PAGE_TOKENS / 16, TEAMS = WARPS / SCORING;
constexpr int TEAM_ROWS = 16 / GROUP, BLOCK_ROWS = TEAMS * TEAM_ROWS;

struct Shared {
    union {
        uint4 tiles[STAGES][2][TILE_CHUNKS];
        float2 partials[SCORING][TEAM_ROWS * GROUP][HEAD_SIZE / 2 + 1];
    };
    uint4 queries[TEAMS][HEAD_SLABS * 16 * 8];
};

// Joins what a team's warps have found for its `queries`, which start with row `row`'s.
INLINE void write_partials(const Attention& job, Shared& shared, const Flash& flash, bool member, int row,
                           int queries) {
    UNROLL for (int half = 0; half < 2; half++) {
        float total = across_lanes(flash.total[half], Add(), 4);
        if (!member || half * 8 + lane() / 4 >= queries) continue;
        float2* partial = shared.partials[threadIdx.x / 32 % SCORING][half * 8 + lane() / 4];
        UNROLL for (int chunk = 0; chunk < HEAD_SIZE / 8; chunk++) {
            partial[chunk * 4 + lane() % 4] = {flash.values[chunk * 4 + half * 2],
                                               flash.values[chunk * 4 + half * 2 + 1]};
        }
        if (lane() % 4 == 0) partial[HEAD_SIZE / 2] = {flash.most[half], total};
    }
    __syncthreads();
    for (int index = threadIdx.x; index < queries * HEAD_SIZE / 2; index += THREADS) {
        int query = index / (HEAD_SIZE / 2), pair = index % (HEAD_SIZE / 2);
        Merged merged;
        UNROLL for (auto& partial : shared.partials) {
            merged.add(partial[query][pair], partial[query][HEAD_SIZE / 2]);
        }
        float* partial = partial_of(job, row + query / GROUP, blockIdx.x * GROUP + query % GROUP, blockIdx.y);
        reinterpret_cast<float2*>(partial)[pair] = merged.values;
        if (pair == 0) reinterpret_cast<float2*>(partial)[HEAD_SIZE / 2] = {merged.most, merged.total};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    decode_attention(const __grid_constant__ Attention job) {
    Shared& shared = shared_memory<Shared>();
    const int kv_head = blockIdx.x, split = blockIdx.y, row = blockIdx.z, own = warp();
    if (row >= job.step->rows) return;
    const Sequence sequence = job.step->sequence_of(row);
    if ((row - sequence.first_row) % BLOCK_ROWS != 0) return;
    const int rows = min(BLOCK_ROWS, sequence.first_row + sequence.rows - row);
    const int first = position_of(sequence, row), length = first + rows;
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
    // A block's rows are on at most two pages.
    const u32 first_page = pages[first / PAGE_TOKENS], last_page = pages[(length - 1) / PAGE_TOKENS];
    for (int chunk = threadIdx.x; chunk < TEAMS * HEAD_SLABS * 16 * 8; chunk += THREADS)
        (&shared.queries[0][0])[chunk] = {};

    // The length that each of this lane's two queries sees.
    const int team = own / SCORING, team_first = first + team * TEAM_ROWS + 1;
    const int2 ends = {min(length, team_first + int(lane() / 4) / GROUP),
                       min(length, team_first + int(lane() / 4 + 8) / GROUP)};
    Flash flash;
    int stage = 0, queries = rows * GROUP;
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
                Head head(job, row + (query ? index / GROUP : position - first),
                          query ? kv_head * GROUP + index % GROUP : QUERY_HEADS + kind * KV_HEADS + kv_head);
                if (query) {
                    head.write<16>(shared.queries[index / (TEAM_ROWS * GROUP)], index % (TEAM_ROWS * GROUP));
                } else {
                    head.cache(job, first >= start ? first_page : last_page, kv_head, kind, position - start,
                               position >= first);
                    head.write<PAGE_TOKENS>(tiles[kind], position - start);
                }
            }
            __syncthreads();
        }
        if (team * TEAM_ROWS < rows) {
            float scores[8] = {};
            uint4 weights[1];
            const int key = own % SCORING * 16;
            Flash::score<16, 16>(shared.queries[team], 0, tiles[KEYS], key, scores);
            flash.weigh<16>(scores, {ends.x - start - key, ends.y - start - key}, weights);
            flash.gather<16>(weights, tiles[VALUES], key);
        }
        __syncthreads();
        fetch(start + STAGES * STRIDE, stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

    write_partials(job, shared, flash, team == 0, row, min(rows, TEAM_ROWS) * GROUP);
    if (rows > TEAM_ROWS) {
        __syncthreads();
        write_partials(job, shared, flash, team == 1, row + TEAM_ROWS, (rows - TEAM_ROWS) * GROUP);
    }
    settle(job.ledger, balance - expected);
}
