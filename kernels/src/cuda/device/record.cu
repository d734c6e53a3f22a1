// Copies values to the host for an audit: some columns of some rows, of f32 or of an operand.
#include "dispatch.cuh"

struct Record {
    float* to;
    const float* from;  // null for an operand
    Operand operand;
    const Placed* placed;  // if not null, the operand's row is the entry of choice number `row`
    const int* starts;
    int row, rows, pitch, first, width, prefill;
};

extern "C" __global__ void record(const __grid_constant__ Record job) {
    await_inputs();
    const int index = blockIdx.x * blockDim.x + threadIdx.x, column = job.first + index % job.width;
    if (index >= job.rows * job.width) return;
    const int row = job.placed ? job.starts[job.placed[job.row].expert] + job.placed[job.row].rank
                               : job.row + index / job.width;
    job.to[index] = job.from      ? job.from[u64(row) * job.pitch + column]
                    : job.prefill ? widen(*job.operand.at<true>(row, place_of<true>(column)))
                                  : widen(*job.operand.at<false>(row, place_of<false>(column)));
}
