// Adds a row's weighted results to the residual, in the order of its choices. One block for each row.
#include "dispatch.cuh"

extern "C" __global__ void combine_experts(const __grid_constant__ Dispatch job) {
    constexpr int PITCH = TILES * TILE_COLUMNS / 4;
    await_inputs();
    const float4* results[CHOICES];
    float weights[CHOICES];
    UNROLL for (int choice = 0; choice < CHOICES; choice++) {
        Placed placed = job.placed[blockIdx.x * CHOICES + choice];
        results[choice] = reinterpret_cast<const float4*>(job.results) +
                          u64(job.starts[placed.expert] + placed.rank) * PITCH;
        weights[choice] = placed.weight;
    }
    float4* row = reinterpret_cast<float4*>(job.residual) + u64(blockIdx.x) * PITCH;
    for (int at = threadIdx.x; at < job.normed.columns / 4; at += blockDim.x) {
        float4 sum = row[at];
        UNROLL for (int choice = 0; choice < CHOICES; choice++) {
            float4 more = results[choice][at];
            float weight = weights[choice];
            sum = {fmaf(more.x, weight, sum.x), fmaf(more.y, weight, sum.y), fmaf(more.z, weight, sum.z),
                   fmaf(more.w, weight, sum.w)};
        }
        row[at] = sum;
    }
}
