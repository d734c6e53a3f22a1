// Gated DeltaNet row by row, for old cards and in place of a kernel that has failed an audit. One block for
// each value head and sequence. A thread has one element of the query, the key and the value, and that
// value's column.
#include "delta.cuh"

INLINE float across_head(float value) {
    __shared__ float of_warps[SIZE / 32];
    value = across_lanes(value, Add());
    __syncthreads();
    of_warps[warp()] = value;
    __syncthreads();
    return of_warps[0] + of_warps[1] + of_warps[2] + of_warps[3];
}

extern "C" __global__ void __launch_bounds__(SIZE) plain_delta(const __grid_constant__ Delta job) {
    __shared__ __align__(16) float query[SIZE], key[SIZE];
    __shared__ u32 written_sum;
    await_inputs();
    if (blockIdx.y >= job.step->sequence_count) return;
    const Sequence sequence = job.step->sequences[blockIdx.y];
    const int head = blockIdx.x, own = threadIdx.x;
    State& state = job.state(sequence.slot, head);
    float column[SIZE] = {}, history[TAPS - 1][3] = {};
    auto each_kept = [&](auto visit) {
        UNROLL for (int i = 0; i < SIZE; i++) visit(column[i], state.matrix[own][i]);
        UNROLL for (int i = 0; i < 3 * (TAPS - 1); i++)
            visit(history[i / 3][i % 3], state.history[i / 3][i % 3][own]);
    };
    if (sequence.start > 0) {
        u32 balance = own < 2 ? -state.sums[own] : 0;
        each_kept([&](float& held, float stored) { balance += __float_as_uint(held = stored); });
        settle(job.ledger, balance);
    }
    written_sum = 0;

    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; row++) {
        const float* input = job.row(row);
        float mixed[3];
        UNROLL for (int part = 0; part < 3; part++) {
            const int channel = first_channel(head, part) + own;
            mixed[part] = convolve(job.taps[channel], history[0][part], history[1][part], history[2][part],
                                   input[channel]);
            history[0][part] = history[1][part], history[1][part] = history[2][part],
            history[2][part] = input[channel];
        }
        query[own] = mixed[QUERY] * rsqrtf(across_head(mixed[QUERY] * mixed[QUERY]) + 1e-6f) * QUERY_SCALE;
        key[own] = mixed[KEY] * rsqrtf(across_head(mixed[KEY] * mixed[KEY]) + 1e-6f);
        __syncthreads();
        const float decay = decay_of(job.rate[head], input[ALPHAS + head] + job.bias[head]);
        float recalled = 0, result = 0;
        UNROLL for (int i = 0; i < SIZE; i++) recalled = fmaf(column[i] *= decay, key[i], recalled);
        const float change = sigmoid(input[BETAS + head]) * (mixed[VALUE] - recalled);
        UNROLL for (int i = 0; i < SIZE; i++) result =
            fmaf(column[i] = fmaf(key[i], change, column[i]), query[i], result);
        result *= rsqrtf(across_head(result * result) / SIZE + job.epsilon) * job.norm[own];
        const int at = head * SIZE + own;
        *(job.prefill ? job.output.at<true>(row, place_of<true>(at))
                      : job.output.at<false>(row, place_of<false>(at))) =
            pack(result * silu(input[GATES + at]), 0);

        if (row != last_sure_row(sequence)) continue;
        u32 sum = 0;
        each_kept([&](float held, float& stored) { sum += __float_as_uint(stored = held); });
        settle(&written_sum, sum);
        __syncthreads();
        if (own < 2) state.sums[own] = own == 0 ? written_sum : 0;
    }
}
