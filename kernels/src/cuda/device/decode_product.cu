// Multiplies one row by a matrix, at the speed at which the weights can be read.
//
// The tiles of a block's strips are dealt in turn to WARPS warps, and one more warp fetches each round of
// them into a ring, starting before the kernel ahead has ended. The row is kept in shared memory, and with
// NORMS it is normed here. With experts there may be SEVERAL rows, and then the blocks are dealt out to them.
#include "decode.cuh"
#include "ring.cuh"

// More than this in flight would gain no bandwidth, and make every other read wait in a longer queue.
constexpr int FLIGHT_BYTES = 32 << 10;
// Strips whose sums are added up at one time, by one thread for each pair of them.
constexpr int BATCH = THREADS < 128 ? THREADS / 8 : 16;
// Where `gang_product` can stand in for this kernel, experts are summed in its order, which is by number.
constexpr bool SORTED = SIDE_BY_SIDE && STORED_TILES % WARPS == 0;

struct Shared {
    uint4 ring[RING_BYTES / 16];
    uint4 row[TILES * TILE_COLUMNS / 8];
    float2 sums[WARPS][BATCH * 8];
    RingBarriers barriers;
    int experts[32];
    union {
        float weights[32];
        int choices[32];  // if SORTED
    };
    u32 checksums[WARPS];
    float tile_squares[TILES];
    u32 book[BOOK_ROOM];
};

template <typename Format>
constexpr int ROUND_CHUNKS = WARPS * TILE_CHUNKS<Format>;
template <typename Format>
constexpr int SLOTS =
    RING_BYTES / 16 / ROUND_CHUNKS<Format> < MAX_SLOTS ? RING_BYTES / 16 / ROUND_CHUNKS<Format> : MAX_SLOTS;

// With dependent launch, two kernels share a processor. The later one holds back its first fetches until the
// earlier has issued its last: sooner, they would only delay it, and now they cover the gap between the two.
// The earlier never waits for the later, and results do not depend on the timing.
struct Baton {
    volatile u32* held;

    INLINE Baton(const Product& product) {
        if (!DEPENDENT_LAUNCH) return;
        u32 processor;
        asm("mov.u32 %0, %smid;" : "=r"(processor));
        held = product.batons + processor % 256;
        if (lane() == 0) {
            while (*held == product.launch - 1) __nanosleep(100);
            *held = product.launch;
        }
        __syncwarp();
    }

    INLINE void pass() {
        if (DEPENDENT_LAUNCH && lane() == 0) *held = 0;
    }
};

template <typename Format>
INLINE void supply(const Product& product, Shared& shared, const Share<Format>& share, int row) {
    Baton baton(product);
#if ROUTED
    // The logits are from the kernel ahead for gate and up, and from one that has ended for down.
    if (STACKED) await_inputs();
    Choice choice = choose_in_set(product, row);
    int place = SORTED ? 0 : lane();
    UNROLL for (int i = 0; SORTED && i < TAKEN; i++) place +=
        __shfl_sync(ALL_LANES, choice.expert, i) < choice.expert;
    if (lane() < TAKEN) {
        shared.experts[place] = choice.expert;
        if (STACKED) shared.weights[place] = choice.weight;
        if (SORTED) shared.choices[place] = lane();
    }
    __threadfence_block();
    __syncwarp();
#endif
    constexpr int ROUNDS = (FLIGHT_BYTES / 16 + ROUND_CHUNKS<Format> - 1) / ROUND_CHUNKS<Format>;
    constexpr int AHEAD = ROUNDS < 2 ? 2 : ROUNDS;
    Ring<SLOTS<Format>> ring{shared.barriers}, arrived{shared.barriers};
    for (int first = 0; first < share.count * TILES; first += WARPS) {
        int pieces = min(WARPS, share.count * TILES - first);
        u32 own = first + min(lane(), pieces - 1u), tile = own % TILES, within = tile % STORED_TILES;
        const uint4* from =
            stored_tile<Format>(share.segment, shared.experts, share.strip(own / TILES), tile);
        int joined = lane() == 0 || within == 0 ? min(pieces - lane(), STORED_TILES - within) : 0;
        if (AHEAD < SLOTS<Format> && first >= AHEAD * WARPS) arrived.await_filled(), arrived.advance();
        ring.template fill<TILE_CHUNKS<Format>, true>(shared.ring + ring.slot * ROUND_CHUNKS<Format>, from,
                                                      pieces, joined);
    }
    baton.pass();
    finish_filling();
    if (!CHECKED) return;
    u32 expected = share.template expected<32>(shared.experts, TILES);
    asm volatile("bar.sync 2, %0;" ::"n"(THREADS + 32) : "memory");
    settle(product.ledger, (lane() < WARPS ? shared.checksums[lane()] : 0) - expected);
}

INLINE void stage_row(const Product& product, Shared& shared, int row) {
    if constexpr (NORMS) {
        normalize_row<false, TILES, WARPS>(product.normed, row, shared.tile_squares,
                                           [&](int place, uint4 values) { shared.row[place / 8] = values; });
    } else {
        await_inputs();
        const uint4* values = reinterpret_cast<const uint4*>(product.input.at<false>(row, 0));
        UNROLL for (int first = 0; first < TILES * 32; first += THREADS) {
            if (first + threadIdx.x < TILES * 32)
                copy_async(shared.row + first + threadIdx.x, values + first + threadIdx.x);
        }
        commit_copies();
        await_copies<0>();
    }
    team_barrier<WARPS>();
}

// The fetching warp settles the block's account, while the others end the last sums.
INLINE void hand_over(Shared& shared, u32 checksum) {
    shared.checksums[threadIdx.x / 32] = sum_of_lanes(checksum);
    asm volatile("bar.arrive 2, %0;" ::"n"(THREADS + 32) : "memory");
}

template <typename Format>
INLINE void multiply(const Product& product, Shared& shared, const Share<Format>& share, int row) {
    const int own = warp();
    stage_book<Format>(shared.book);
    stage_row(product, shared, row);

    Ring<SLOTS<Format>> ring{shared.barriers};
    u32 checksum = 0, index = own / TILES, tile = own % TILES;
    for (int batch = 0; batch == 0 || batch < share.count; batch += BATCH) {
        const u32 end = min(batch + BATCH, share.count), ending = batch + threadIdx.x / 8;
        Outputs<false> outputs{product, int(share.segment.first_output + share.strip(ending) * STRIP_ROWS +
                                            threadIdx.x % 8 * 2)};
        float2 prior;
        if (ending < end) prior = outputs.prior(row);
        if (batch > 0) team_barrier<WARPS>();
        for (; index < end; index += tile / TILES, tile %= TILES) {
            float sums[1][4] = {};
            float2* part = shared.sums[tile] + (index - batch) * 8 + lane() / 4;
            ROLLED for (; tile < TILES; tile += WARPS) {
                ring.await_filled();
                u32 at =
                    SORTED ? shared.choices[tile / STORED_TILES] * STORED_TILES + tile % STORED_TILES : tile;
                const uint4* inputs = shared.row + at * 32 + lane() % 4;
                checksum += multiply_tile<Format>(
                    shared.ring + (ring.slot * WARPS + own) * TILE_CHUNKS<Format>, shared.book, sums,
                    [&](int, int eighth) { return inputs[4 * eighth]; });
                ring.release();
            }
            if (lane() % 4 == 0) *part = {sums[0][0], sums[0][2]};
        }
        if (CHECKED && end == share.count) hand_over(shared, checksum);
        team_barrier<WARPS>();
        if (ending >= end) continue;
        float2 total = {0, 0};
        UNROLL for (int part = 0; part < WARPS && part < TILES; part++) {
            total = {total.x + shared.sums[part][threadIdx.x].x, total.y + shared.sums[part][threadIdx.x].y};
        }
        outputs.write(row, share.segment.template scaled<Format>(total), prior,
                      STACKED ? shared.weights[share.strip(ending) / EXPERT_STRIPS] : 1);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS + 32, RESIDENT)
    decode_product(const __grid_constant__ Product product) {
    Shared& shared = shared_memory<Shared>();
    shared.barriers.init(WARPS);
    if (*product.rows == 0) return await_inputs();
    const Segment& last = product.segments[SEGMENTS - 1];
    if (blockIdx.x >= last.first_share + last.shares) {
        // A block with no strips only holds its processor's place while the next kernel is let in.
        await_inputs();
        for (long long start = clock64(); DEPENDENT_LAUNCH && clock64() - start < 3000;) __nanosleep(100);
        return;
    }
    __syncthreads();
    const u32 rows = SEVERAL ? *product.rows : 1, row = blockIdx.x % rows;
    with_segment(product, blockIdx.x, [&](auto kind, const Segment& segment) {
        Share<typename decltype(kind)::Type> share(segment, blockIdx.x / rows - segment.first_share,
                                                   (segment.shares - row + rows - 1) / rows, segment.strips);
        warp() == WARPS ? supply(product, shared, share, row) : multiply(product, shared, share, row);
    });
}
