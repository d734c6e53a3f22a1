// What the two sampling kernels share. They follow `sampling.rs`, which defines the draw.
#pragma once
#include "step.cuh"

// Below every logit, and finite.
constexpr float FORBIDDEN = -1e30f;

// What one slice of the vocabulary holds. Scores and totals are relative to its own largest logit.
struct Slice {
    u64 likeliest;  // ranked by logit
    u64 luckiest;   // ranked by logit / temperature + noise
    float total;    // of exp(logit); NaN if a logit is not finite
    float tempered_total;
    u32 logits_sum, unused;
};

struct Sample {
    const Step* step;
    float* logits;
    const float*
        unsteered;  // if not null, the steered draws are made again, and their logprobs are from these
    Slice* slices;
    u64* candidates;
    u32* last_sampled;
    int vocab, pitch;
};

// A value with its token, ordered by value and then by the lower token. Zero ranks below all.
INLINE u64 ranked(float value, u32 token) { return u64(order_of(value)) << 32 | ~token; }
INLINE float value_of(u64 ranked) { return value_at(ranked >> 32); }
INLINE u32 token_of(u64 ranked) { return ~u32(ranked); }

INLINE float gumbel(const Draw& draw, u32 token) {
    u64 bits = draw.noise_key + 0x9e3779b97f4a7c15 * token;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    float uniform = (u32((bits ^ bits >> 31) >> 32) + 0.5f) * 0x1p-32f;
    return -logf(-log1pf(-fminf(uniform, 0.99999994f)));
}

// Every thread of the block gets the same bits. Zero must leave a value unchanged.
template <typename T, typename Combine>
INLINE T across_block(T value, Combine combine) {
    __shared__ T of_warps[32];
    value = across_lanes(value, combine);
    __syncthreads();
    if (lane() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return across_lanes(lane() < blockDim.x / 32 ? of_warps[lane()] : T(0), combine);
}
