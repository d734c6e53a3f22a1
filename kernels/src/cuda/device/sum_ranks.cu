// `Op::Sum`. In decode a thread takes one pair of each row. In prefill a block takes whole rows, and `stages`
// says which of sending, signalling and adding it does, as NCCL may carry the rows between two launches.
#include "ranks.cuh"

constexpr int SENDS = 1, SIGNALS = 2, ADDS = 4;

struct Sum {
    const Exchange& job;
    const u32 number = job.number();
    const int rows = job.step->rows;
    const bool first = job.index == 0;
    u32 checksum = 0;

    template <typename T>
    INLINE T* in(u8* place, bool bare = false) const {
        return reinterpret_cast<T*>(place + number % 2 * job.second_half + (bare ? job.rows_start : 0));
    }
    INLINE float2& value(u64 pair) const { return reinterpret_cast<float2*>(job.values)[pair]; }
    INLINE float2& last(u64 pair) const { return reinterpret_cast<float2*>(job.last)[pair]; }

    INLINE float2 change(u64 pair) const {
        return first ? value(pair) : float2{value(pair).x - last(pair).x, value(pair).y - last(pair).y};
    }

    // `of` gives another rank's change. It is called in the first sum too, so that no rank gets ahead.
    template <typename Of>
    INLINE void add(u64 pair, float2 own, Of of) {
        if (!isfinite(own.x + own.y) && (!first || job.rank == 0)) *job.alarm = 1;
        float2 total = last(pair);
        for (int rank = 0; rank < job.ranks; rank++) {
            float2 more = rank == job.rank ? own : of(rank);
            total = !first ? float2{total.x + more.x, total.y + more.y} : rank == 0 ? more : total;
        }
        value(pair) = last(pair) = total;
        checksum += __float_as_uint(total.x) + __float_as_uint(total.y);
    }

    template <typename Visit>
    INLINE void each_other(Visit visit) const {
        for (int rank = 0; rank < job.ranks; rank++) {
            if (rank != job.rank) visit(rank);
        }
    }

    INLINE void decode() {
        const int pair = blockIdx.x * blockDim.x + threadIdx.x, pairs = job.pitch / 2, end = rows * pairs;
        if (2 * pair >= job.width) return;
        for (int at = pair; at < end; at += pairs) {
            const float2 own = change(at);
            each_other([&](int rank) { send(in<uint4>(job.to[rank]) + at, own, number); });
        }
        for (int at = pair; at < end; at += pairs) {
            add(at, change(at),
                [&](int rank) { return receive(job, in<uint4>(job.from[rank]) + at, number); });
        }
    }

    template <typename Visit>
    INLINE void each_pair(int row, Visit visit) const {
        _Pragma("unroll 4") for (int pair = threadIdx.x; 2 * pair < job.width; pair += blockDim.x) {
            visit(u64(row) * job.pitch / 2 + pair);
        }
    }

    // Rows are sent one ahead of those that are added, so that both directions of a bus are busy.
    INLINE void prefill() {
        for (int row = blockIdx.x, before = row - gridDim.x; before < rows; before = row, row += gridDim.x) {
            if (row < rows && job.stages & SENDS) {
                each_pair(row, [&](u64 at) {
                    const float2 own = change(at);
                    each_other([&](int rank) { in<float2>(job.to[rank], true)[at] = own; });
                });
            }
            if (job.stages & SIGNALS) {
                __syncthreads();
                if (threadIdx.x < job.ranks && threadIdx.x != job.rank) {
                    __threadfence_system();
                    if (row < rows) send(in<uint4>(job.to[threadIdx.x]) + row, {}, number);
                    if (before >= 0) receive(job, in<uint4>(job.from[threadIdx.x]) + before, number);
                    __threadfence_system();
                }
                __syncthreads();
            }
            if (before >= 0 && job.stages & ADDS) {
                each_pair(before, [&](u64 at) {
                    add(at, change(at),
                        [&](int rank) { return __ldcv(in<float2>(job.from[rank], true) + at); });
                });
            }
        }
    }
};

extern "C" __global__ void sum_ranks(const __grid_constant__ Exchange job) {
    Sum sum{job};
    await_inputs_alone();
    job.stages == 0 ? sum.decode() : sum.prefill();
    // One thread would let the next kernel in for the whole block.
    __syncthreads();
    admit_next_kernel();
    tally(job.sum, sum.checksum);
}
