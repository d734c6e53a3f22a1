// Multiplies many rows by a matrix on tensor cores, decoding the weights in registers on the way.
//
// A job is 8 strips by one group of up to ROWS rows, and a block takes every n-th job. Each of 8 warps has
// one strip, and all share the rows. A ninth fetches both into rings, and runs ahead into the next job. On
// Hopper the two warpgroups take turns at decoding and multiplying. Every sum runs over the columns in order,
// so a row's bits do not depend on its group.
#include "fragments.cuh"
#include "product.cuh"
#include "ring.cuh"
#if HOPPER
#include "hopper.cuh"
#endif

struct Shared {
    uint4 slabs[SLAB_SLOTS][ROWS * 8];  // several to a slot for a short group
    uint4 tiles[TILE_SLOTS][WARPS * SLOT_BYTES / 16];
    RingBarriers slab_barriers, tile_barriers;
};

struct Rings {
    Shared& shared;
    Ring<SLAB_SLOTS> slabs{shared.slab_barriers};
    Ring<TILE_SLOTS> tiles{shared.tile_barriers};
};

// One job, in which the group is taken as COUNT rows.
template <typename JobFormat, int COUNT>
struct Job {
    using Format = JobFormat;
    static constexpr int SIZE = COUNT, SLOT_SLABS = ROWS / COUNT;
    const Segment& segment;
    Group group;
    int first_strip;

    // A warp with no strip of its own repeats the last, to keep step with the others.
    INLINE u32 stored_strip(int warp) const {
        return group.expert * segment.strips + min(first_strip + warp, segment.strips - 1);
    }
};

// Calls `visit` with each of this block's jobs, at the least size that holds its group.
template <typename Visit>
INLINE void each_sized_job(const Product& product, Visit visit) {
    each_job<WARPS>(product, [&](auto kind, const Segment& segment, Group group, int first_strip) {
        using Format = typename decltype(kind)::Type;
        if constexpr (ROWS > 128) {
            if (group.end - group.first > 128) return visit(Job<Format, 256>{segment, group, first_strip});
        }
        if constexpr (ROWS > 64) {
            if (group.end - group.first > 64) return visit(Job<Format, 128>{segment, group, first_strip});
        }
        visit(Job<Format, 64>{segment, group, first_strip});
    });
}

INLINE void supply(const Product& product, Rings rings) {
    each_sized_job(product, [&](auto job) {
        using Job = decltype(job);
        constexpr int CHUNKS = TILE_CHUNKS<typename Job::Format>;
        const uint4* tiles = job.segment.template tile<typename Job::Format>(job.stored_strip(lane()), 0);
        ROLLED for (int slab = 0; slab < TILES * 4; slab += Job::SLOT_SLABS) {
            if (slab % 4 == 0)
                rings.tiles.fill<CHUNKS>(rings.shared.tiles[rings.tiles.slot], tiles + slab / 4 * CHUNKS,
                                         WARPS);
            const uint4* from =
                reinterpret_cast<const uint4*>(product.input.at<true>(job.group.first, (slab + lane()) * 64));
            rings.slabs.fill<Job::SIZE * 8>(rings.shared.slabs[rings.slabs.slot], from, Job::SLOT_SLABS);
        }
    });
    finish_filling();
}

template <int COUNT>
INLINE void multiply_slab(const uint4* slab, uint4 (&fragments)[4], float (&sums)[COUNT / 2]) {
#if HOPPER
    u64 descriptor = slab_descriptor(slab);
    pin(fragments), pin(sums);
    begin_wgmma();
    UNROLL for (int i = 0; i < 4; i++) wgmma<COUNT>(sums, fragments[i], descriptor + 2 * i);
    finish_wgmma();
    pin(fragments), pin(sums);
#else
    UNROLL for (int half = 0; half < 2; half++) {
        const uint4* own = slab + slab_chunk(lane() % 8, half * 4 + lane() / 8);
        UNROLL for (int group = 0; group < COUNT / 8; group++) {
            uint4 input = load_fragments(own + group * 64);
            mma(sums + 4 * group, fragments[2 * half], input.x, input.y);
            mma(sums + 4 * group, fragments[2 * half + 1], input.z, input.w);
        }
    }
#endif
}

template <typename Format, int COUNT>
INLINE void write_sums(const Outputs<true> outputs, const Job<Format, COUNT>& job,
                       const float (&sums)[COUNT / 2]) {
    const Group group = job.group;
    constexpr int BATCH = HOPPER ? 16 : 8;
    UNROLL for (int start = 0; start < COUNT / 4; start += BATCH) {
        auto row = [&](int i) -> int { return group.first + (start + i) / 2 * 8 + lane() % 4 * 2 + i % 2; };
        float2 priors[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (row(i) < group.end) priors[i] = outputs.prior(row(i));
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            int at = (start + i) / 2 * 4 + i % 2;
            if (row(i) < group.end)
                outputs.write(row(i), job.segment.template scaled<Format>({sums[at], sums[at + 2]}),
                              priors[i]);
        }
    }
}

INLINE void multiply(const Product& product, Rings rings) {
    const int own = warp();
    u32 balance = 0;
    each_sized_job(product, [&](auto job) {
        using Job = decltype(job);
        using Format = typename Job::Format;
        float sums[Job::SIZE / 2] = {};
        u32 expected = lane() == 0 ? job.segment.sums[job.stored_strip(own)] : 0;
        ROLLED for (int tile = 0; tile < TILES; tile++) {
            rings.tiles.await_filled();
            const uint4* weights = rings.shared.tiles[rings.tiles.slot] + own * TILE_CHUNKS<Format>;
            Spans<Format> spans(weights);
            UNROLL for (int piece = 0; piece < 4; piece++) {
                uint4 fragments[4];
                spans.decode(piece, fragments);
                if (piece == 1) balance += tile_sum<Format>(weights);
                if (piece % Job::SLOT_SLABS == 0) rings.slabs.await_filled();
                multiply_slab<Job::SIZE>(
                    rings.shared.slabs[rings.slabs.slot] + piece % Job::SLOT_SLABS * Job::SIZE * 8, fragments,
                    sums);
                if ((piece + 1) % Job::SLOT_SLABS == 0) rings.slabs.release<false>();
            }
            rings.tiles.release();
        }
        balance -= expected;
        int strip = job.first_strip + own;
        if (strip >= job.segment.strips) return;
        write_sums({product, int(job.segment.first_output + strip * STRIP_ROWS + lane() / 4 * 2)}, job, sums);
    });
    settle(product.ledger, balance);
}

extern "C" __global__ void __launch_bounds__(HOPPER ? 384 : 288, 1)
    prefill_product(const __grid_constant__ Product product) {
    Shared& shared = shared_memory<Shared>();
    shared.slab_barriers.init(WARPS);
    shared.tile_barriers.init(WARPS);
    __syncthreads();
    await_inputs();
    if (warp() >= WARPS) {
#if HOPPER
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
#endif
        if (warp() == WARPS) supply(product, {shared});
    } else {
#if HOPPER
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
#endif
        multiply(product, {shared});
    }
}
