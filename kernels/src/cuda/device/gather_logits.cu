// Brings every rank's share of the logits to the first. `values` holds this rank's.
#include "ranks.cuh"

extern "C" __global__ void gather_logits(const __grid_constant__ Exchange job) {
    await_inputs_alone();
    for (int draw = 0; draw < job.step->draw_count; draw++) {
        const float2* own = reinterpret_cast<float2*>(job.values + u64(draw) * job.pitch);
        float2* whole = reinterpret_cast<float2*>(job.logits + u64(draw) * job.logits_pitch);
        for (int rank = 0; rank < job.ranks; whole += job.shares[rank++] / 2) {
            const int pairs = (job.shares[rank] + 1) / 2;
            for (int pair = blockIdx.x * blockDim.x + threadIdx.x; pair < pairs;
                 pair += gridDim.x * blockDim.x) {
                if (job.rank == 0) {
                    const uint4* letter = reinterpret_cast<uint4*>(job.from[rank]) + draw * pairs + pair;
                    whole[pair] = rank == 0 ? own[pair] : receive(job, letter, job.number());
                } else if (rank == job.rank) {
                    send(reinterpret_cast<uint4*>(job.to[0]) + draw * pairs + pair, own[pair], job.number());
                }
            }
        }
    }
}
