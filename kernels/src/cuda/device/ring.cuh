// A ring of shared-memory slots, which one warp fills from global memory while others use them.
#pragma once
#include "ptx.cuh"

struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }

    INLINE void arrive() {
        asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(this))
                     : "memory");
    }

    // Waits for the end of a phase, counted from zero. Phase -1 has always ended.
    INLINE void wait(int phase) {
#if HOPPER
        asm volatile(
            "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::
                "r"(shared_address(this)),
            "r"(phase & 1)
            : "memory");
#else
        asm volatile(
            "{.reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done nanosleep.u32 20; @!done bra again;}" ::
                "r"(shared_address(this)),
            "r"(phase & 1)
            : "memory");
#endif
    }
};

// Orders this thread's use of shared memory before that of `wgmma` and of bulk copies.
INLINE void publish_shared() {
#if HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

constexpr int MAX_SLOTS = 8;

struct RingBarriers {
    Barrier filled[MAX_SLOTS], emptied[MAX_SLOTS];

    // For all threads, before a barrier.
    INLINE void init(int using_warps) {
        if (threadIdx.x >= MAX_SLOTS) return;
        filled[threadIdx.x].init(HOPPER ? 1 : 32);
        emptied[threadIdx.x].init(using_warps);
        publish_shared();
    }
};

// One warp's place in the ring. Each warp keeps its own, and all go through the slots in order.
template <int SLOTS>
struct Ring {
    static_assert(1 <= SLOTS && SLOTS <= MAX_SLOTS);
    RingBarriers& barriers;
    int slot = 0, lap = 0;

    INLINE void advance() {
        if (++slot == SLOTS) slot = 0, lap++;
    }

    INLINE void await_filled() const { barriers.filled[slot].wait(lap); }

    // Loads that this warp has issued may still be queued behind another block's, and a bulk copy would
    // overtake them; hence the fence. What only `wgmma` has read, and finished with, needs none.
    template <bool LOADED = true>
    INLINE void release() {
        if (LOADED) publish_shared();
        __syncwarp();
        if (lane() == 0) barriers.emptied[slot].arrive();
        advance();
    }

    // Once the slot is free, starts to copy `pieces` runs of CHUNKS chunks, each from its own lane's `from`,
    // to consecutive places. What is read ONCE pushes nothing else out of the L2 cache. A lane may speak for
    // `joined` runs that follow each other in memory, and the lanes of the later ones then for none.
    template <int CHUNKS, bool ONCE = false>
    INLINE void fill(uint4* to, const uint4* from, int pieces, int joined = 1) {
        barriers.emptied[slot].wait(lap - 1);
        u32 filled = shared_address(barriers.filled + slot);
#if HOPPER
        u64 policy;
        if (ONCE) {
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        } else {
            asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
        }
        if (lane() == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(filled),
                         "r"(pieces * CHUNKS * 16)
                         : "memory");
        __syncwarp();
        if (lane() < pieces && joined > 0) {
            asm volatile(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
                    "r"(shared_address(to + lane() * CHUNKS)),
                "l"(from), "r"(joined * CHUNKS * 16), "r"(filled), "l"(policy)
                : "memory");
        }
        __syncwarp();
#else
        // No cache hint: with one, ptxas 13.0 sometimes makes an illegal instruction of `cp.async`.
        _Pragma("unroll 2") for (int piece = 0; piece < pieces; piece++) {
            const uint4* run =
                reinterpret_cast<const uint4*>(__shfl_sync(ALL_LANES, u64(from), piece)) + lane();
            each_own_chunk<CHUNKS>([&](int at) { copy_async(to + piece * CHUNKS + lane() + at, run + at); });
        }
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(filled) : "memory");
#endif
        advance();
    }
};

// For the filling warp, before it ends.
INLINE void finish_filling() {
    if (!HOPPER) asm volatile("cp.async.wait_all;" ::: "memory");
}
