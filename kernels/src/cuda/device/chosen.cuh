// How generated rows read experts. With ROUTED, the chosen experts of one set form one matrix: one below the
// other for gate and up, whose results take the routing weights, and side by side for down. The set has TAKEN
// of a row's choices, from FIRST_CHOICE on.
#pragma once
#include "product.cuh"

constexpr bool SIDE_BY_SIDE = ROUTED && ENDING == ACCUMULATE, STACKED = ROUTED && !SIDE_BY_SIDE;

#if ROUTED
#include "routing.cuh"

// For a whole warp: lane c gets the set's choice c, if that is under TAKEN.
INLINE Choice choose_in_set(const Product& product, int row) {
    Choice choice = choose(product.logits + row * product.logits_pitch);
    if (FIRST_CHOICE == 0) return choice;
    return {__shfl_down_sync(ALL_LANES, choice.expert, FIRST_CHOICE) - FIRST_EXPERT,
            __shfl_down_sync(ALL_LANES, choice.weight, FIRST_CHOICE)};
}
#else
constexpr int EXPERT_STRIPS = 1;
#endif

// The stored strip that holds a tile of one of the matrix's strips.
INLINE u32 stored_strip(const int* experts, u32 strip, u32 tile) {
    if (SIDE_BY_SIDE) return experts[tile / STORED_TILES] * EXPERT_STRIPS + strip;
    return STACKED ? experts[strip / EXPERT_STRIPS] * EXPERT_STRIPS + strip % EXPERT_STRIPS : strip;
}

template <typename Format>
INLINE const uint4* stored_tile(const Segment& segment, const int* experts, u32 strip, u32 tile) {
    return segment.tile<Format>(stored_strip(experts, strip, tile),
                                SIDE_BY_SIDE ? tile % STORED_TILES : tile);
}
