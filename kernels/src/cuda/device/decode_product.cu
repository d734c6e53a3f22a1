// Multiplies up to ROWS (1, 8 or 16) rows by a matrix, at the speed at which the weights can be read.
//
// A block takes every n-th strip of one segment. Their tiles are dealt in turn to WARPS warps, and one more
// warp fetches each round of them into a ring, starting before the kernel ahead has ended. A strip's partial
// sums are added in an order that depends only on WARPS. Tensor cores treat the rows alike and apart, so a
// row's bits do not depend on ROWS. A single row is kept in shared memory, and normed here.
//
// With ROUTED, each row has blocks of its own, and its chosen experts form one matrix: one below the other
// for gate and up, whose results take the routing weights, and side by side for down.
#include "product.cuh"
#if ROUTED
#include "routing.cuh"
#endif

constexpr int ROW_GROUPS = (ROWS + 7) / 8, THREADS = WARPS * 32;
// More than this in flight would gain no bandwidth, and make every other read wait in a longer queue.
constexpr int FLIGHT_BYTES = 32 << 10;
// Strips whose sums are added up at one time.
constexpr int BATCH = 16 / ROWS;

struct Shared {
    uint4 ring[RING_BYTES / 16];
    uint4 row[ROWS == 1 ? TILES * TILE_COLUMNS / 8 : 1];
    float2 sums[WARPS][BATCH * ROWS * 8];
    RingBarriers barriers;
    int experts[32];
    float expert_weights[32];
    u32 balances[WARPS + 1];
    float tile_squares[TILES];
};

// This block's strips.
template <typename Format>
struct Share {
    static constexpr int ROUND_CHUNKS = WARPS * TILE_CHUNKS<Format>;
    static constexpr int SLOTS =
        RING_BYTES / 16 / ROUND_CHUNKS < MAX_SLOTS ? RING_BYTES / 16 / ROUND_CHUNKS : MAX_SLOTS;
    const Segment& segment;
    int first, count;

    INLINE Share(const Segment& segment)
        : segment(segment),
          first(blockIdx.x - segment.first_share),
          count((segment.strips - first + segment.shares - 1) / segment.shares) {}

    INLINE int strip(int index) const { return first + index * segment.shares; }
};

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

// The stored strip that holds a tile of one of the matrix's strips.
INLINE u32 stored_strip(const Product& product, const Shared& shared, u32 strip, u32 tile) {
    if (!ROUTED) return strip;
    if (!NORMS) return shared.experts[tile / STORED_TILES] * product.expert_strips + strip;
    return shared.experts[strip / product.expert_strips] * product.expert_strips +
           strip % product.expert_strips;
}

// Returns this lane's part of what the tiles should sum to.
template <typename Format>
INLINE u32 supply(const Product& product, Shared& shared, const Share<Format>& share) {
    Baton baton(product);
#if ROUTED
    // The logits are from the kernel ahead for gate and up, and from one that has ended for down.
    if (NORMS) await_inputs();
    Choice choice = choose(product.logits + blockIdx.y * product.logits_pitch);
    if (lane() >= product.first_choice) {
        shared.experts[lane() - product.first_choice] = choice.expert - product.first_expert;
        shared.expert_weights[lane() - product.first_choice] = choice.weight;
    }
    __threadfence_block();
    __syncwarp();
#endif
    constexpr int SLOTS = Share<Format>::SLOTS;
    constexpr int ROUNDS =
        (FLIGHT_BYTES / 16 + Share<Format>::ROUND_CHUNKS - 1) / Share<Format>::ROUND_CHUNKS;
    constexpr int AHEAD = ROUNDS < 2 ? 2 : ROUNDS;
    Ring<SLOTS> ring{shared.barriers}, arrived{shared.barriers};
    for (int first = 0; first < share.count * TILES; first += WARPS) {
        int pieces = min(WARPS, share.count * TILES - first);
        u32 own = first + min(lane(), pieces - 1u), tile = own % TILES;
        u64 stored = stored_strip(product, shared, share.strip(own / TILES), tile) * STORED_TILES +
                     tile % STORED_TILES;
        if (AHEAD < SLOTS && first >= AHEAD * WARPS) arrived.await_filled(), arrived.advance();
        uint4* slot = shared.ring + ring.slot * Share<Format>::ROUND_CHUNKS;
        ring.template fill<TILE_CHUNKS<Format>, true>(
            slot, share.segment.tiles + stored * TILE_CHUNKS<Format>, pieces);
    }
    baton.pass();
    constexpr int SIDE_BY_SIDE = TILES / STORED_TILES;
    u32 expected = 0;
    for (u32 index = lane(); CHECKED && index < share.count * SIDE_BY_SIDE; index += 32) {
        expected += share.segment.sums[stored_strip(product, shared, share.strip(index / SIDE_BY_SIDE),
                                                    index % SIDE_BY_SIDE * STORED_TILES)];
    }
    finish_filling();
    return expected;
}

INLINE void stage_row(const Product& product, Shared& shared) {
    if constexpr (NORMS) {
        normalize_row<false, TILES, WARPS>(product.normed, blockIdx.y, shared.tile_squares,
                                           [&](int place, uint4 values) { shared.row[place / 8] = values; });
    } else {
        await_inputs();
        const uint4* row = reinterpret_cast<const uint4*>(product.input.at<false>(blockIdx.y, 0));
        UNROLL for (int first = 0; ROWS == 1 && first < TILES * 32; first += THREADS) {
            if (first + threadIdx.x < TILES * 32)
                copy_async(shared.row + first + threadIdx.x, row + first + threadIdx.x);
        }
        commit_copies();
        await_copies<0>();
    }
    team_barrier<WARPS>();
}

// Returns this lane's part of the tile's checksum.
template <typename Format>
INLINE u32 multiply_tile(const uint4* weights, const uint4* const (&inputs)[ROW_GROUPS], int tile,
                         float (&sums)[ROW_GROUPS][4]) {
    Spans<Format> spans(weights);
    UNROLL for (int piece = 0; piece < 4; piece++) {
        uint4 fragments[4];
        spans.decode(piece, fragments);
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
                uint4 input = inputs[group][tile * 32 + piece * 8 + half * 4];
                mma(sums[group], fragments[2 * half], input.x, input.y);
                mma(sums[group], fragments[2 * half + 1], input.z, input.w);
            }
        }
    }
    return tile_sum<Format>(weights);
}

// Returns this lane's part of what the tiles summed to.
template <typename Format>
INLINE u32 multiply(const Product& product, Shared& shared, const Share<Format>& share, int rows) {
    const int own = warp();
    const uint4* inputs[ROW_GROUPS];
    UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
        const f16* row = product.input.at<false>(min(int(group * 8 + lane() / 4), rows - 1), 0);
        inputs[group] = (ROWS == 1 ? shared.row : reinterpret_cast<const uint4*>(row)) + lane() % 4;
    }
    // Each thread ends with some of a batch's pairs of sums, which are numbered by strip, row and lane.
    constexpr int ENDINGS = (BATCH * ROWS * 8 + THREADS - 1) / THREADS;
    auto each_ending = [&](int batch, auto visit) {
        UNROLL for (int i = 0, pair = threadIdx.x; i < ENDINGS; i++, pair += THREADS) {
            int index = batch + pair / (ROWS * 8), row = pair / 8 % ROWS + blockIdx.y;
            if (pair >= BATCH * ROWS * 8 || index >= share.count || row >= rows) continue;
            visit(i, pair, row,
                  Outputs<false>{
                      product, share.segment.first_output + share.strip(index) * STRIP_ROWS + pair % 8 * 2});
        }
    };
    stage_row(product, shared);

    Ring<Share<Format>::SLOTS> ring{shared.barriers};
    u32 checksum = 0, index = own / TILES, tile = own % TILES;
    for (int batch = 0; batch < share.count; batch += BATCH) {
        float2 priors[ENDINGS];
        each_ending(batch,
                    [&](int i, int, int row, Outputs<false> outputs) { priors[i] = outputs.prior(row); });
        if (batch > 0) team_barrier<WARPS>();
        for (u32 end = min(batch + BATCH, share.count); index < end; index += tile / TILES, tile %= TILES) {
            float sums[ROW_GROUPS][4] = {};
            float2* partial = shared.sums[tile] + (index - batch) * ROWS * 8 + lane() / 4;
            ROLLED for (; tile < TILES; tile += WARPS) {
                ring.await_filled();
                checksum += multiply_tile<Format>(
                    shared.ring + (ring.slot * WARPS + own) * TILE_CHUNKS<Format>, inputs, tile, sums);
                ring.release();
            }
            UNROLL for (int i = 0; i < 2 * ROW_GROUPS; i++) {
                int row = i / 2 * 8 + lane() % 4 * 2 + i % 2;
                if (row < ROWS) partial[row * 8] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
            }
        }
        team_barrier<WARPS>();
        each_ending(batch, [&](int i, int pair, int row, Outputs<false> outputs) {
            float2 total = {0, 0};
            UNROLL for (int part = 0; part < WARPS && part < TILES; part++) {
                total = {total.x + shared.sums[part][pair].x, total.y + shared.sums[part][pair].y};
            }
            // The routing weight goes on the up projection.
            float weight = ROUTED && NORMS
                               ? shared.expert_weights[outputs.output / STRIP_ROWS / product.expert_strips]
                               : 1;
            outputs.write(row,
                          {ENDING == MULTIPLY ? total.x * weight : total.x,
                           ENDING == SILU ? total.y : total.y * weight},
                          priors[i]);
        });
    }
    return checksum;
}

extern "C" __global__ void __launch_bounds__(THREADS + 32, RESIDENT)
    decode_product(const __grid_constant__ Product product) {
    Shared& shared = shared_memory<Shared>();
    shared.barriers.init(WARPS);
    int rows = *product.rows;
    if (blockIdx.y >= rows) return await_inputs();
    const Segment& last = product.segments[SEGMENTS - 1];
    if (blockIdx.x >= last.first_share + last.shares) {
        // A block with no strips only holds its processor's place while the next kernel is let in.
        await_inputs();
        for (long long start = clock64(); DEPENDENT_LAUNCH && clock64() - start < 3000;) __nanosleep(100);
        return;
    }
    __syncthreads();
    u32 balance;
    with_segment(product, blockIdx.x, [&](auto kind, const Segment& segment) {
        Share<typename decltype(kind)::Type> share(segment);
        balance = warp() == WARPS ? -supply(product, shared, share) : multiply(product, shared, share, rows);
    });
    if (!CHECKED) return;
    // Each warp's balance is arbitrary, so they are added up here to spare the ledger the atomics.
    balance = across_lanes(balance, Add());
    if (lane() == 0) shared.balances[threadIdx.x / 32] = balance;
    __syncthreads();
    if (warp() == 0) settle(product.ledger, lane() <= WARPS ? shared.balances[lane()] : 0);
}
