// How a row chooses its experts. See `Mixture` in `program.rs`.
#pragma once
#include "ptx.cuh"

struct Choice {
    int expert;
    float weight;
};

// For a whole warp: lane c gets choice c. The one after the routed choices is the shared expert.
INLINE Choice choose(const float* logits) {
    constexpr int OWN = (EXPERTS + 31) / 32, SHARED_LOGIT = (EXPERTS + 15) / 16 * 16;
    u32 orders[OWN];
    UNROLL for (int i = 0; i < OWN; i++) {
        orders[i] = i * 32 + lane() < EXPERTS ? max(order_of(logits[i * 32 + lane()]), 1u) : 0;
    }
    float logit = CHOICES > USED ? logits[SHARED_LOGIT] : 0;
    int expert = EXPERTS;
    ROLLED for (int choice = 0; choice < USED; choice++) {
        u32 best = 0, index = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            if (orders[i] > best) best = orders[i], index = i * 32 + lane();
        }
        u32 largest = largest_of_lanes(best);
        index = ~largest_of_lanes(best == largest ? ~index : 0);
        UNROLL for (int i = 0; i < OWN; i++) {
            if (i * 32 + lane() == index) orders[i] = 0;
        }
        if (lane() == choice) expert = index, logit = value_at(largest);
    }
    float share = __expf(logit - __shfl_sync(ALL_LANES, logit, 0));
    float total = across_lanes(lane() < USED ? share : 0, Add());
    return {expert, lane() < USED ? __fdividef(share, total) : sigmoid(logit)};
}
