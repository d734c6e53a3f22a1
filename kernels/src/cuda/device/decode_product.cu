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

struct Shared {
    uint4 ring[WARPS][STAGES][SLOT_BYTES / 16];
    uint4 row[ROWS == 1 ? TILES * TILE_COLUMNS / 8 : 1];
    float2 sums[2][WARPS][ROWS * 8];
#if HOPPER
    Barrier filled[WARPS][STAGES];
#endif
    float tile_squares[TILES];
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
        // From here on the next kernel's weights can have the memory bus.
        if (strip >= segment.strips - TRIGGER * segment.shares) start_next_kernel();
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

template <typename Format>
INLINE void multiply(const Product& product, const Segment& segment, int rows) {
    Shared& shared = shared_memory<Shared>();
    const int own = warp(), first_strip = blockIdx.x - segment.first_share;
    TileStream<Format> stream(shared, segment, first_strip);
    u32 balance = 0;
    for (int strip = first_strip + threadIdx.x * segment.shares; strip < segment.strips; strip += WARPS * 32 * segment.shares) {
        balance -= segment.sums[strip];
    }
    stage_row(product, shared);
    __syncwarp();

    const uint4* inputs[ROW_GROUPS];
    UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
        const f16* row = product.input.at<false>(min(int(group * 8 + lane() / 4), rows - 1), 0);
        inputs[group] = (ROWS == 1 ? shared.row : reinterpret_cast<const uint4*>(row)) + lane() % 4;
    }
    constexpr int ENDINGS = (ROWS * 8 + WARPS * 32 - 1) / (WARPS * 32);
    int side = 0;
    for (int strip = first_strip; strip < segment.strips; strip += segment.shares, side ^= 1) {
        Outputs<false> outputs{product, product.ending, int(segment.first_output + strip * STRIP_ROWS + lane() % 8 * 2)};
        float2 priors[ENDINGS];
        UNROLL for (int i = 0, pair = threadIdx.x; i < ENDINGS; i++, pair += WARPS * 32) {
            if (pair < rows * 8) priors[i] = outputs.prior(pair / 8);
        }
        float sums[ROW_GROUPS][4] = {};
        _Pragma("unroll 1") for (int tile = own; tile < TILES; tile += WARPS) {
            const uint4* weights = stream.next();
            balance += tile_sum<Format>(weights);
            UNROLL for (int piece = 0; piece < 4; piece++) {
                uint4 fragments[4];
                decode_piece<Format>(weights, piece, fragments);
                UNROLL for (int half = 0; half < 2; half++) {
                    UNROLL for (int group = 0; group < ROW_GROUPS; group++) {
                        uint4 input = inputs[group][tile * 32 + piece * 8 + half * 4];
                        mma(sums[group], fragments[2 * half], input.x, input.y);
                        mma(sums[group], fragments[2 * half + 1], input.z, input.w);
                    }
                }
            }
            stream.refill();
        }
        UNROLL for (int i = 0; i < 2 * ROW_GROUPS; i++) {
            int row = i / 2 * 8 + lane() % 4 * 2 + i % 2;
            if (row < ROWS) shared.sums[side][own][row * 8 + lane() / 4] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
        }
        __syncthreads();
        UNROLL for (int i = 0, pair = threadIdx.x; i < ENDINGS; i++, pair += WARPS * 32) {
            if (pair >= rows * 8) break;
            float2 total = {0, 0};
            UNROLL for (auto& sums : shared.sums[side]) total = {total.x + sums[pair].x, total.y + sums[pair].y};
            outputs.write(pair / 8, total, priors[i]);
        }
    }
    // Each warp's balance is arbitrary, so they are added up here to spare the ledger the atomics.
    balance = across_lanes(balance, Add());
    u32* balances = reinterpret_cast<u32*>(shared.sums[side]);
    if (lane() == 0) balances[own] = balance;
    __syncthreads();
    if (own == 0) settle(product.ledger, lane() < WARPS ? balances[lane()] : 0);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT) decode_product(const __grid_constant__ Product product) {
    int rows = *product.rows;
    if (rows == 0) return await_inputs();
    with_segment(product, blockIdx.x, [&](auto format, const Segment& segment) { multiply<decltype(format)>(product, segment, rows); });
}
