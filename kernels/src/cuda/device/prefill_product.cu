// Multiplies many rows by a matrix on tensor cores, decoding the weights in registers on the way.
//
// A job is 8 strips by ROWS rows, and a block takes every n-th job. Each of 8 warps streams one strip through
// STAGES private slots, and all share the rows, which come one slab at a time through SLABS buffers. On
// Hopper a ninth warp fetches the slabs, and the two warpgroups take turns at decoding and multiplying.
// Every sum runs over the columns in order, so a row's bits do not depend on ROWS or on its neighbours.
#include "product.cuh"
#if HOPPER
#include "hopper.cuh"
#endif

constexpr int WARPS = 8;

struct Shared {
    uint4 slabs[SLABS][ROWS * 8];
    uint4 ring[WARPS][STAGES][SLOT_BYTES / 16];
#if HOPPER
    Barrier filled[SLABS], emptied[SLABS];
#endif
};

// Calls `visit` with the group of strips and the first row of each of this block's jobs. Rows vary fastest,
// so that blocks which run together share weights.
template <typename Visit>
INLINE void each_job(const Product& product, Visit visit) {
    const Segment& last = product.segments[SEGMENTS - 1];
    int row_groups = (*product.rows + ROWS - 1) / ROWS;
    for (int job = blockIdx.x; job < (last.first_share + last.shares) * row_groups; job += gridDim.x) {
        visit(job / row_groups, job % row_groups * ROWS);
    }
}

INLINE const uint4* slab_source(const Product& product, int first_row, int slab) {
    return reinterpret_cast<const uint4*>(product.input.at<true>(first_row, slab * 64));
}

#if HOPPER

struct Slabs {
    Shared& shared;
    int taken = 0;

    INLINE void supply(const Product& product) {
        each_job(product, [&](int, int first_row) {
            for (int slab = 0; slab < TILES * 4; slab++, taken++) {
                shared.emptied[taken % SLABS].wait(taken / SLABS - 1);
                shared.filled[taken % SLABS].copy(shared.slabs[taken % SLABS], slab_source(product, first_row, slab), ROWS * 128);
            }
        });
    }

    INLINE void begin(const Product&, int) {}

    INLINE void multiply(const Product&, int, int, uint4 (&fragments)[4], float (&sums)[ROWS / 2]) {
        shared.filled[taken % SLABS].wait(taken / SLABS);
        u64 slab = slab_descriptor(shared.slabs[taken % SLABS]);
        pin(fragments), pin(sums);
        begin_wgmma();
        UNROLL for (int i = 0; i < 4; i++) wgmma<ROWS>(sums, fragments[i], slab + 2 * i);
        finish_wgmma();
        pin(fragments), pin(sums);
        if (lane() == 0) shared.emptied[taken % SLABS].arrive();
        taken++;
    }
};

#else

struct Slabs {
    Shared& shared;

    INLINE void fetch(const Product& product, int first_row, int slab) {
        const uint4* from = opaque(slab_source(product, first_row, slab) + threadIdx.x);
        UNROLL for (int chunk = 0; chunk < ROWS * 8; chunk += WARPS * 32) {
            copy_async(shared.slabs[slab % 2] + chunk + threadIdx.x, from + chunk);
        }
        commit_copies();
    }

    INLINE void begin(const Product& product, int first_row) { fetch(product, first_row, 0); }

    INLINE void multiply(const Product& product, int first_row, int slab, uint4 (&fragments)[4], float (&sums)[ROWS / 2]) {
        await_copies<0>();
        __syncthreads();
        if (slab + 1 < TILES * 4) fetch(product, first_row, slab + 1);
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int group = 0; group < ROWS / 8; group++) {
                uint4 input = load_fragments(shared.slabs[slab % 2] + slab_chunk(lane() % 8, half * 4 + lane() / 8) + group * 64);
                mma(sums + 4 * group, fragments[2 * half], input.x, input.y);
                mma(sums + 4 * group, fragments[2 * half + 1], input.z, input.w);
            }
        }
    }
};

#endif

// Returns this lane's part of the strip's checksum.
template <typename Format>
INLINE u32 multiply_strip(const Product& product, const uint4* tiles, int first_row, Slabs& slabs, float (&sums)[ROWS / 2]) {
    auto slot = [&, own = warp()](int tile) { return slabs.shared.ring[own][tile % STAGES]; };
    auto fetch = [&](int tile) {
        const uint4* from = opaque(tiles + tile * TILE_CHUNKS<Format> + lane());
        if (tile < TILES) each_own_chunk<Format>([&](int at) { copy_async(slot(tile) + lane() + at, from + at); });
        commit_copies();
    };
    UNROLL for (int tile = 0; tile < STAGES; tile++) fetch(tile);
    slabs.begin(product, first_row);
    u32 sum = 0;
    _Pragma("unroll 1") for (int tile = 0; tile < TILES; tile++) {
        await_copies<STAGES - 1>();
        __syncwarp();
        Spans<Format> spans(slot(tile));
        UNROLL for (int piece = 0; piece < 4; piece++) {
            uint4 fragments[4];
            spans.decode(piece, fragments);
            if (piece == 1) sum += tile_sum<Format>(slot(tile));
            slabs.multiply(product, first_row, tile * 4 + piece, fragments, sums);
        }
        __syncwarp();
        fetch(tile + STAGES);
    }
    return sum;
}

INLINE void write_sums(const Outputs<true> outputs, int first_row, int rows, const float (&sums)[ROWS / 2]) {
    constexpr int BATCH = 16;
    UNROLL for (int start = 0; start < ROWS / 4; start += BATCH) {
        auto row = [&](int i) -> int { return first_row + (start + i) / 2 * 8 + lane() % 4 * 2 + i % 2; };
        float2 priors[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (row(i) < rows) priors[i] = outputs.prior(row(i));
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            int at = (start + i) / 2 * 4 + i % 2;
            if (row(i) < rows) outputs.write(row(i), {sums[at], sums[at + 2]}, priors[i]);
        }
    }
}

INLINE void work(const Product& product, Slabs& slabs) {
    u32 balance = 0;
    each_job(product, [&](int share, int first_row) {
        float sums[ROWS / 2] = {};
        int output = -1;
        with_segment(product, share, [&](auto kind, const Segment& segment) {
            using Format = typename decltype(kind)::Type;
            // A warp with no strip of its own repeats the last, to keep step with the others.
            int strip = (share - segment.first_share) * WARPS + warp(), read = min(strip, segment.strips - 1);
            const uint4* tiles = segment.tiles + u64(read) * TILES * TILE_CHUNKS<Format>;
            balance += multiply_strip<Format>(product, tiles, first_row, slabs, sums);
            if (lane() == 0) balance -= segment.sums[read];
            if (strip == read) output = segment.first_output + strip * STRIP_ROWS + lane() / 4 * 2;
        });
        if (output >= 0) write_sums({product, ENDING, output}, first_row, *product.rows, sums);
    });
    settle(product.ledger, balance);
}

extern "C" __global__ void __launch_bounds__(HOPPER ? 384 : 256, 1) prefill_product(const __grid_constant__ Product product) {
    Slabs slabs{shared_memory<Shared>()};
#if HOPPER
    if (threadIdx.x < SLABS) {
        slabs.shared.filled[threadIdx.x].init(1);
        slabs.shared.emptied[threadIdx.x].init(WARPS);
        publish_shared();
    }
    __syncthreads();
    await_inputs();
    if (warp() >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == WARPS * 32) slabs.supply(product);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        work(product, slabs);
    }
#else
    await_inputs();
    work(product, slabs);
#endif
}
