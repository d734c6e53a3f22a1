// Makes each row's choices. One warp for each row.
#include "dispatch.cuh"
#include "routing.cuh"

extern "C" __global__ void route(const __grid_constant__ Dispatch job) {
    int row = blockIdx.x * (blockDim.x / 32) + warp();
    await_inputs();
    if (row >= job.rows) return;
    Choice choice = choose(job.logits + u64(row) * job.logits_pitch);
    if (lane() < CHOICES)
        job.placed[row * CHOICES + lane()] = {choice.expert, choice.weight,
                                              atomicAdd(job.counts + choice.expert, 1)};
}
