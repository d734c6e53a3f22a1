// Gated DeltaNet for generated tokens, whole. One block for each value head and sequence keeps the state in
// registers, where it loads it before the kernel ahead has ended. Four lanes share one element of the value.
#include "delta.cuh"

constexpr int WARPS = SIZE / 8, OWN = SIZE / 16;

INLINE float dot(float4 a, float4 b, float sum) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum)))); }
INLINE u32 bits_sum(float4 x) { return __float_as_uint(x.x) + __float_as_uint(x.y) + __float_as_uint(x.z) + __float_as_uint(x.w); }

// The bound is above the block's size, so as to leave registers for the kernel that shares the processor.
extern "C" __global__ void __launch_bounds__(768, 1) decode_delta(const __grid_constant__ Delta job) {
    __shared__ float4 mixed[3][SIZE / 4];
    __shared__ float squares[WARPS], factors[2];
    __shared__ u32 read_sum, written_sum;
    if (blockIdx.y >= job.step->sequence_count) return;
    const Sequence sequence = job.step->sequences[blockIdx.y];
    const int head = blockIdx.x, element = threadIdx.x / 4, part = threadIdx.x / SIZE;
    State& state = job.state(sequence.slot, head);
    float4* stored = reinterpret_cast<float4*>(state.matrix[element]) + lane() % 4;
    const int channel = first_channel(head, min(part, VALUE)) + threadIdx.x % SIZE;

    float4 matrix[OWN] = {}, taps = job.taps[channel];
    float history[TAPS - 1] = {}, weight = job.norm[element];
    auto checksum = [&] {
        u32 sum = 0;
        UNROLL for (float4 values : matrix) sum += bits_sum(values);
        UNROLL for (float value : history) sum += __float_as_uint(value);
        return sum;
    };
    if (threadIdx.x == 0) read_sum = sequence.start > 0 ? -(state.sums[0] + state.sums[1]) : 0, written_sum = 0;
    if (sequence.start > 0) {
        UNROLL for (int i = 0; i < OWN; i++) matrix[i] = stored[4 * i];
        UNROLL for (int age = 0; age < TAPS - 1; age++) history[age] = part <= VALUE ? state.history[age][part][threadIdx.x % SIZE] : 0;
    }
    __syncthreads();
    settle(&read_sum, checksum());
    await_inputs();

    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; row++) {
        float gate = job.row(row)[GATES + head * SIZE + element];
        if (part <= VALUE) {
            float own = job.row(row)[channel];
            reinterpret_cast<float*>(mixed)[threadIdx.x] = convolve(taps, history[0], history[1], history[2], own);
            history[0] = history[1], history[1] = history[2], history[2] = own;
        } else if (lane() == 0 && threadIdx.x % SIZE < 64) {
            factors[threadIdx.x / 32 % 2] = threadIdx.x / 32 % 2 ? sigmoid(job.row(row)[BETAS + head]) : expf(job.log_decay(row, head));
        }
        __syncthreads();
        float4 query = mixed[QUERY][lane()], key = mixed[KEY][lane()];
        float query_scale = rsqrtf(across_lanes(dot(query, query, 0), Add()) + 1e-6f) * QUERY_SCALE;
        float key_scale = rsqrtf(across_lanes(dot(key, key, 0), Add()) + 1e-6f);
        float decay = factors[0], recalled = 0, result = 0;
        UNROLL for (int i = 0; i < OWN; i++) recalled = dot(matrix[i], mixed[KEY][4 * i + lane() % 4], recalled);
        recalled = across_lanes(recalled, Add(), 4) * decay * key_scale;
        float change = factors[1] * (reinterpret_cast<float*>(mixed[VALUE])[element] - recalled) * key_scale;
        UNROLL for (int i = 0; i < OWN; i++) {
            float4 k = mixed[KEY][4 * i + lane() % 4], s = matrix[i];
            matrix[i] = {fmaf(k.x, change, s.x * decay), fmaf(k.y, change, s.y * decay), fmaf(k.z, change, s.z * decay), fmaf(k.w, change, s.w * decay)};
            result = dot(matrix[i], mixed[QUERY][4 * i + lane() % 4], result);
            if (row + 1 == sequence.first_row + sequence.rows) stored[4 * i] = matrix[i];
        }
        result = across_lanes(result, Add(), 4) * query_scale;
        float square = across_lanes(result * result, Add());
        if (lane() == 0) squares[threadIdx.x / 32] = square;
        __syncthreads();
        float scale = rsqrtf(across_lanes(squares[lane() % WARPS], Add(), WARPS) / (4 * SIZE) + job.epsilon);
        if (lane() % 4 == 0) *job.output.at<false>(row, place_of<false>(head * SIZE + element)) = pack(result * scale * weight * silu(gate), 0);
    }

    UNROLL for (int age = 0; age < TAPS - 1; age++) {
        if (part <= VALUE) state.history[age][part][threadIdx.x % SIZE] = history[age];
    }
    settle(&written_sum, checksum());
    __syncthreads();
    if (threadIdx.x == 0) {
        state.sums[0] = written_sum, state.sums[1] = 0;
        if (read_sum != 0) atomicAdd(job.ledger, read_sum);
    }
}
