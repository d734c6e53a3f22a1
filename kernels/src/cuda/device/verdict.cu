// Ends a step: reports each entry of the ledger that is not zero, and clears it. Vectors are too small to
// be summed where they are used, so they are summed here, after their last use. One block for each entry.
#include "step.cuh"

struct Entry {
    const uint4* vector;  // null for any other entry
    u32 chunks, sum;
};

struct Verdict {
    const Step* step;
    const Entry* entries;
    u32* ledger;
};

extern "C" __global__ void verdict(const __grid_constant__ Verdict job) {
    __shared__ u32 balance;
    Entry entry = CHECKED ? job.entries[blockIdx.x] : Entry{};
    await_inputs();
    if (threadIdx.x == 0) balance = job.ledger[blockIdx.x] - entry.sum;
    u32 sum = 0;
    _Pragma("unroll 4") for (int chunk = threadIdx.x; chunk < entry.chunks; chunk += blockDim.x) {
        sum += word_sum(entry.vector[chunk]);
    }
    __syncthreads();
    settle(&balance, sum);
    __syncthreads();
    if (threadIdx.x == 0 && balance != 0) {
        reinterpret_cast<u32*>(job.step->results + 1)[blockIdx.x] = balance;
        job.ledger[blockIdx.x] = 0;
    }
}
