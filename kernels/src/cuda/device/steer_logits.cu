// Adds to the logits of the draws that are steered. A token that is not allowed gets `FORBIDDEN`.
#include "sampling.cuh"

extern "C" __global__ void steer_logits(const __grid_constant__ Sample job) {
    await_inputs();
    const float* offsets = job.step->draws[blockIdx.y].offsets;
    const int token = blockIdx.x * blockDim.x + threadIdx.x;
    const u64 at = u64(blockIdx.y) * job.pitch + token;
    if (offsets && token < job.vocab) job.logits[at] = fmaxf(job.unsteered[at] + offsets[token], FORBIDDEN);
}
