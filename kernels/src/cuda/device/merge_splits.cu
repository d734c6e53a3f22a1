// Merges the splits of decode attention, in order. One block for each row and head.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(HEAD_SIZE / 2)
    merge_splits(const __grid_constant__ Attention job) {
    admit_next_kernel();
    int head = blockIdx.x, row = blockIdx.y;
    if (row >= job.step->rows) return;
    int splits = min(SPLITS, position_of(job.step->sequence_of(row), row) / PAGE_TOKENS + 1);
    await_inputs();
    const int column = head * HEAD_SIZE + threadIdx.x * 2;
    float2 gates = job.gates(row, column);
    constexpr int BATCH = 12;
    Merged merged;
    for (int first = 0; first < splits; first += BATCH) {
        float2 values[BATCH], weights[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const float2* partial =
                reinterpret_cast<const float2*>(partial_of(job, row, head, min(first + i, splits - 1)));
            values[i] = partial[threadIdx.x], weights[i] = partial[HEAD_SIZE / 2];
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i < splits) merged.add(values[i], weights[i]);
        }
    }
    job.write<false>(row, column, merged.values, __frcp_rn(merged.total), gates);
}
