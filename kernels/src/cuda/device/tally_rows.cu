// Takes the checksum of the rows that enter or leave a stage, and looks whether they are finite. One block
// for each row.
#include "step.cuh"

struct Tally {
    const Step* step;
    const float* values;
    u32 *sum, *alarm;
    int width, pitch;
};

extern "C" __global__ void tally_rows(const __grid_constant__ Tally job) {
    await_inputs();
    if (blockIdx.x >= job.step->rows) return;
    u32 sum = 0;
    _Pragma("unroll 8") for (int column = threadIdx.x; column < job.width; column += blockDim.x) {
        const float value = job.values[u64(blockIdx.x) * job.pitch + column];
        sum += __float_as_uint(value);
        if (!isfinite(value)) *job.alarm = 1;
    }
    tally(job.sum, sum);
}
