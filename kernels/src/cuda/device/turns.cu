// The cosine and sine of rope's angles, once for all layers. One block for each row.
#include "step.cuh"

struct Turns {
    const Step* step;
    const float* frequencies;
    float2* turns;
    int pairs;
    float magnitude;
};

extern "C" __global__ void turns(const __grid_constant__ Turns job) {
    await_inputs();
    int row = blockIdx.x;
    if (row >= job.step->rows || threadIdx.x >= job.pairs) return;
    float sine, cosine;
    sincosf(position_of(job.step->sequence_of(row), row) * job.frequencies[threadIdx.x], &sine, &cosine);
    job.turns[row * job.pairs + threadIdx.x] = {cosine * job.magnitude, sine * job.magnitude};
}
