// Gated DeltaNet for generated tokens, whole. One block for each value head and sequence keeps the state in
// registers, where it loads it before the kernel ahead has ended. A warp has 8 elements of the value, and a
// lane 4 elements of the key.
#include "delta.cuh"

constexpr int OWN = 8, WARPS = SIZE / OWN;

INLINE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }

// The warp's 8 columns times a vector. Lanes 4i to 4i + 3 get the product of column i.
INLINE float multiply(const float4 (&matrix)[OWN], float4 vector) {
    float sums[OWN];
    UNROLL for (int i = 0; i < OWN; i++) sums[i] = dot(matrix[i], vector);
    UNROLL for (int kept = OWN / 2; kept > 0; kept /= 2) {
        bool upper = lane() & 4 * kept;
        UNROLL for (int i = 0; i < kept; i++) {
            sums[i] = (upper ? sums[kept + i] : sums[i]) +
                      __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[kept + i], 4 * kept);
        }
    }
    return across_lanes(sums[0], Add(), 4);
}

// The bound is above the block's size, so as to leave registers for the kernel that shares the processor.
extern "C" __global__ void __launch_bounds__(768, 1) decode_delta(const __grid_constant__ Delta job) {
    __shared__ float4 mixed[3][SIZE / 4];
    __shared__ float squares[WARPS], decay, beta;
    __shared__ u32 read_sum, written_sum;
    if (blockIdx.y >= job.step->sequence_count) return;
    const Sequence sequence = job.step->sequences[blockIdx.y];
    const int head = blockIdx.x, element = threadIdx.x / 4, part = threadIdx.x / SIZE;
    State& state = job.state(sequence.slot, head);
    auto stored = [&](int i) -> float4& {
        return reinterpret_cast<float4*>(state.matrix[threadIdx.x / 32 * OWN + i])[lane()];
    };
    // Each thread reads one input of a row: a channel, or else the head's alpha or beta.
    const bool has_channel = part <= VALUE, has_alpha = threadIdx.x / 32 % 2;
    const int column =
        has_channel ? first_channel(head, part) + threadIdx.x % SIZE : (has_alpha ? ALPHAS : BETAS) + head;
    const float4 taps = job.taps[has_channel ? column : 0];
    const float weight = job.norm[element], rate = job.rate[head], bias = job.bias[head];

    float4 matrix[OWN] = {};
    float history[TAPS - 1] = {};
    auto checksum = [&] {
        u32 sum = 0;
        UNROLL for (float4 values : matrix) sum += word_sum(reinterpret_cast<uint4&>(values));
        UNROLL for (float value : history) sum += __float_as_uint(value);
        return sum;
    };
    if (threadIdx.x == 0)
        read_sum = sequence.start > 0 ? -(state.sums[0] + state.sums[1]) : 0, written_sum = 0;
    if (sequence.start > 0) {
        UNROLL for (int i = 0; i < OWN; i++) matrix[i] = stored(i);
        UNROLL for (int age = 0; age < TAPS - 1; age++) {
            history[age] = has_channel ? state.history[age][part][threadIdx.x % SIZE] : 0;
        }
    }
    __syncthreads();
    settle(&read_sum, checksum());
    await_inputs();

    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; row++) {
        float gate = job.row(row)[GATES + head * SIZE + element], own = job.row(row)[column];
        if (has_channel) {
            reinterpret_cast<float*>(mixed)[threadIdx.x] =
                convolve(taps, history[0], history[1], history[2], own);
            history[0] = history[1], history[1] = history[2], history[2] = own;
        } else if (lane() == 0 && threadIdx.x % SIZE < 64) {
            (has_alpha ? decay : beta) = has_alpha ? decay_of(rate, own + bias) : sigmoid(own);
        }
        __syncthreads();
        float4 query = mixed[QUERY][lane()], key = mixed[KEY][lane()];
        float query_scale = rsqrtf(across_lanes(dot(query, query), Add()) + 1e-6f) * QUERY_SCALE;
        float key_scale = rsqrtf(across_lanes(dot(key, key), Add()) + 1e-6f), kept = decay;
        float recalled = multiply(matrix, key) * kept * key_scale;
        float changes = beta * (reinterpret_cast<float*>(mixed[VALUE])[element] - recalled) * key_scale;
        UNROLL for (int i = 0; i < OWN; i++) {
            float change = __shfl_sync(ALL_LANES, changes, 4 * i);
            float4 old = matrix[i];
            matrix[i] = {fmaf(key.x, change, old.x * kept), fmaf(key.y, change, old.y * kept),
                         fmaf(key.z, change, old.z * kept), fmaf(key.w, change, old.w * kept)};
        }
        float result = multiply(matrix, query) * query_scale, square = across_lanes(result * result, Add());
        if (lane() == 0) squares[threadIdx.x / 32] = square;
        __syncthreads();
        float scale = rsqrtf(across_lanes(squares[lane() % WARPS], Add(), WARPS) / (4 * SIZE) + job.epsilon);
        if (lane() % 4 == 0)
            *job.output.at<false>(row, place_of<false>(head * SIZE + element)) =
                pack(result * scale * weight * silu(gate), 0);

        if (row != last_sure_row(sequence)) continue;
        settle(&written_sum, checksum());
        __syncthreads();
        UNROLL for (int i = 0; i < OWN; i++) stored(i) = matrix[i];
        UNROLL for (int age = 0; age < TAPS - 1; age++) {
            if (has_channel) state.history[age][part][threadIdx.x % SIZE] = history[age];
        }
        if (threadIdx.x == 0) {
            state.sums[0] = written_sum, state.sums[1] = 0;
            if (CHECKED && read_sum != 0) atomicAdd(job.ledger, read_sum);
        }
    }
}
