// Multiplies up to ROWS (1, 8 or 16) rows by a matrix, at the speed at which the weights can be read.
//
// A block takes every n-th strip of one segment. Its WARPS warps split the strip's TILES tiles between them,
// each streaming its own through a private ring of STAGES slots, which it starts to fill before the kernel
// ahead has ended. The warps' sums are then added in a fixed order. Tensor cores treat the rows alike and
// apart, so a row's bits do not depend on ROWS. A single row is kept in shared memory, and normed here.
#include "product.cuh"
#if HOPPER
#include "hopper.cuh"
#endif

constexpr int ROW_GROUPS = (ROWS + 7) / 8;
// Strips whose sums are added up at one time.
constexpr int BATCH = 16 / ROWS;

struct Shared {
    uint4 ring[WARPS][STAGES][SLOT_BYTES / 16];
    uint4 row[ROWS == 1 ? TILES * TILE_COLUMNS / 8 : 1];
    float2 sums[WARPS][BATCH * ROWS * 8];
#if HOPPER
    Barrier filled[WARPS][STAGES];
#endif
    float tile_squares[TILES];
    u32 balances[WARPS];
};

// With dependent launch, two kernels share a processor. The later one holds back its first fetches until the
// earlier has issued its last: sooner, they would only delay it, and now they cover the gap between the two.
// The earlier never waits for the later, and results do not depend on the timing.
struct Baton {
    volatile u32* held = nullptr;

    INLINE Baton(const Product& product) {
#if DEPENDENT_LAUNCH
        if (threadIdx.x == 0) {
            u32 processor;
            asm("mov.u32 %0, %smid;" : "=r"(processor));
            held = product.batons + processor % 256;
            while (*held == product.launch - 1) __nanosleep(100);
            *held = product.launch;
        }
        __syncthreads();
#endif
    }

    INLINE void pass() {
        if (held) *held = 0;
        held = nullptr;
    }
};

// One warp's tiles, in the order in which it multiplies them.
template <typename Format>
struct TileStream {
    Shared& shared;
    const Segment& segment;
    int own, strip, tile;
    int slot = 0, round = 0;

    INLINE TileStream(Shared& shared, const Segment& segment, int first_strip)
        : shared(shared), segment(segment), own(warp()), strip(first_strip), tile(own) {
#if HOPPER
        if (lane() < STAGES) shared.filled[own][lane()].init(1);
        publish_shared();
#endif
        UNROLL for (int stage = 0; stage < STAGES; stage++) refill();
        round = 0;
    }

    INLINE const uint4* next() {
#if HOPPER
        shared.filled[own][slot].wait(round);
#else
        await_copies<STAGES - 1>();
        __syncwarp();
#endif
        return shared.ring[own][slot];
    }

    // Gives up the current slot to a later tile, if there is one.
    INLINE void refill() {
        __syncwarp();
        if (strip < segment.strips) {
            const uint4* from = segment.tiles + u64(u32(strip * TILES + tile)) * TILE_CHUNKS<Format>;
#if HOPPER
            if (elected()) shared.filled[own][slot].template copy<true>(shared.ring[own][slot], from, 16 * TILE_CHUNKS<Format>);
#else
            from = opaque(from + lane());
            each_own_chunk<Format>([&](int at) { copy_async(shared.ring[own][slot] + lane() + at, from + at); });
#endif
            tile += WARPS;
            if (tile >= TILES) tile = own, strip += segment.shares;
        }
        if (!HOPPER) commit_copies();
        if (++slot == STAGES) slot = 0, round++;
    }
};

// Each warp stages only the tiles that it will multiply.
INLINE void stage_row(const Product& product, Shared& shared) {
    if constexpr (NORMS) {
        normalize_row<false, TILES, WARPS>(product.normed, 0, shared.tile_squares, [] { await_inputs(); },
                                           [&](int place, uint4 values) { shared.row[place / 8] = values; });
    } else {
        await_inputs();
        UNROLL for (int chunk = threadIdx.x; ROWS == 1 && chunk < TILES * 32; chunk += WARPS * 32) {
            shared.row[chunk] = reinterpret_cast<const uint4*>(product.input.values)[chunk];
        }
    }
}

// Returns this lane's part of the tile's checksum.
template <typename Format>
INLINE u32 multiply_tile(const uint4* weights, const uint4* const (&inputs)[ROW_GROUPS], int tile, float (&sums)[ROW_GROUPS][4]) {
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

template <typename Format>
INLINE void multiply(const Product& product, const Segment& segment, int rows) {
    Shared& shared = shared_memory<Shared>();
    const int own = warp(), first_strip = blockIdx.x - segment.first_share;
    u32 balance = 0;
    for (int strip = first_strip + threadIdx.x * segment.shares; strip < segment.strips; strip += WARPS * 32 * segment.shares) {
        balance -= segment.sums[strip];
    }
    Baton baton(product);
    TileStream<Format> stream(shared, segment, first_strip);
    stage_row(product, shared);
    __syncwarp();

    const uint4* inputs[ROW_GROUPS];
    UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
        const f16* row = product.input.at<false>(min(int(group * 8 + lane() / 4), rows - 1), 0);
        inputs[group] = (ROWS == 1 ? shared.row : reinterpret_cast<const uint4*>(row)) + lane() % 4;
    }
    // Each thread ends with some of a batch's pairs of sums, which are numbered by strip, row and lane.
    constexpr int ENDINGS = (BATCH * ROWS * 8 + WARPS * 32 - 1) / (WARPS * 32);
    auto each_ending = [&](int strip, auto visit) {
        UNROLL for (int i = 0, pair = threadIdx.x; i < ENDINGS; i++, pair += WARPS * 32) {
            int ending_strip = strip + pair / (ROWS * 8) * segment.shares, row = pair / 8 % ROWS;
            if (pair >= BATCH * ROWS * 8 || ending_strip >= segment.strips || row >= rows) continue;
            visit(i, pair, row, Outputs<false>{product, product.ending, segment.first_output + ending_strip * STRIP_ROWS + pair % 8 * 2});
        }
    };
    for (int strip = first_strip; strip < segment.strips; strip += BATCH * segment.shares) {
        float2 priors[ENDINGS];
        each_ending(strip, [&](int i, int, int row, Outputs<false> outputs) { priors[i] = outputs.prior(row); });
        _Pragma("unroll 1") for (int index = 0; index < BATCH && strip + index * segment.shares < segment.strips; index++) {
            float sums[ROW_GROUPS][4] = {};
            _Pragma("unroll 1") for (int tile = own; tile < TILES; tile += WARPS) {
                balance += multiply_tile<Format>(stream.next(), inputs, tile, sums);
                stream.refill();
                if (stream.strip + EARLY * segment.shares >= segment.strips) baton.pass();
            }
            if (index == 0 && strip != first_strip) __syncthreads();
            UNROLL for (int i = 0; i < 2 * ROW_GROUPS; i++) {
                int row = i / 2 * 8 + lane() % 4 * 2 + i % 2;
                if (row < ROWS) shared.sums[own][(index * ROWS + row) * 8 + lane() / 4] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
            }
        }
        __syncthreads();
        each_ending(strip, [&](int i, int pair, int row, Outputs<false> outputs) {
            float2 total = {0, 0};
            UNROLL for (auto& sums : shared.sums) total = {total.x + sums[pair].x, total.y + sums[pair].y};
            outputs.write(row, total, priors[i]);
        });
    }
    // Each warp's balance is arbitrary, so they are added up here to spare the ledger the atomics.
    balance = across_lanes(balance, Add());
    if (lane() == 0) shared.balances[own] = balance;
    __syncthreads();
    if (own == 0) settle(product.ledger, lane() < WARPS ? shared.balances[lane()] : 0);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT) decode_product(const __grid_constant__ Product product) {
    int rows = *product.rows;
    if (rows == 0) return await_inputs();
    with_segment(product, blockIdx.x, [&](auto kind, const Segment& segment) { multiply<typename decltype(kind)::Type>(product, segment, rows); });
}
