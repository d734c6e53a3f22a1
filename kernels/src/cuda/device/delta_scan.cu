// Takes the state through a prompt's chunks on tensor cores. One block for each half of a value head and each
// sequence. A warp keeps 16 elements of the value by all of the key as f32 sums, and a fifth fetches chunks.
#include "delta.cuh"
#include "ring.cuh"

constexpr int WARPS = 4, SLOTS = 4;

struct Shared {
    KeyChunk keys[SLOTS];
    ValueChunk values[SLOTS];
    RingBarriers key_barriers, value_barriers;
    u32 written_sum;
};

// Eight sums of a 16 x 16 product as the left operand of the next.
INLINE uint4 as_operand(const float* sums) {
    return each_word([&](int i) { return pack(sums[2 * i], sums[2 * i + 1]); });
}

// sums += left * transposed(right), for a right operand whose rows are named as `load_fragments` wants.
INLINE void multiply(float* sums, uint4 left, uint4 right) {
    mma(sums, left, right.x, right.y);
    mma(sums + 4, left, right.z, right.w);
}

// The sums of a lane are for two elements of the value and, by `row_of`, four of the chunk's rows.
INLINE int row_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

INLINE void scan_chunk(const KeyChunk& heads, const ValueChunk& chunk, int first_element,
                       float (&matrix)[SIZE / 2], float (&results)[8]) {
    const u32 row = lane() / 16 * 8 + lane() % 8, half = lane() / 8 % 2;
    float recalled[8] = {}, changes[8] = {};
    UNROLL for (int at = 0; at < SIZE / 8; at += 2) {
        uint4 state = as_operand(matrix + 4 * at);
        multiply(recalled, state, load_fragments(heads.keys + head_chunk(row, at + half)));
        multiply(results, state, load_fragments(heads.queries + head_chunk(row, at + half)));
    }
    uint4 values = load_fragments<true>(chunk.values + head_chunk(row, first_element / 8 + half));
    UNROLL for (int i = 0; i < 8; i++) {
        float2 pair = unpack(word(values, i / 2));
        recalled[i] = fmaf(-chunk.decay[row_of(i)], recalled[i], i % 2 ? pair.y : pair.x);
        results[i] *= chunk.decay[row_of(i)];
    }
    multiply(changes, as_operand(recalled), load_fragments(chunk.solve[row] + 8 * half));
    multiply(results, as_operand(changes), load_fragments(chunk.mix[row] + 8 * half));
    UNROLL for (int i = 0; i < 8; i++) changes[i] *= chunk.fade[row_of(i)];
    UNROLL for (float& sum : matrix) sum *= chunk.decay[CHUNK - 1];
    UNROLL for (int at = 0; at < SIZE / 8; at += 2) {
        multiply(matrix + 4 * at, as_operand(changes),
                 load_fragments<true>(heads.keys + head_chunk(lane() % 16, at + lane() / 16)));
    }
}

// Replaces the history by the last rows. Returns the sums of what it held and of what it holds.
INLINE uint2 renew_history(const Delta& job, const Sequence& sequence, int head, State& state) {
    uint2 sums = {0, 0};
    UNROLL for (int part = 0; part < 3; part++) {
        float kept[TAPS - 1];
        UNROLL for (int age = 0; age < TAPS - 1; age++) {
            int row = sequence.rows - (TAPS - 1) + age;
            if (sequence.start > 0) sums.x += __float_as_uint(state.history[age][part][threadIdx.x]);
            kept[age] = row >= 0 ? job.row(sequence.first_row + row)[first_channel(head, part) + threadIdx.x]
                        : sequence.start > 0 ? state.history[row + TAPS - 1][part][threadIdx.x]
                                             : 0;
        }
        UNROLL for (int age = 0; age < TAPS - 1; age++) {
            sums.y += __float_as_uint(state.history[age][part][threadIdx.x] = kept[age]);
        }
    }
    return sums;
}

extern "C" __global__ void __launch_bounds__((WARPS + 1) * 32, 1)
    delta_scan(const __grid_constant__ Delta job) {
    Shared& shared = shared_memory<Shared>();
    shared.key_barriers.init(WARPS);
    shared.value_barriers.init(WARPS);
    if (threadIdx.x == 0) shared.written_sum = 0;
    __syncthreads();
    const Sequence sequence = job.step->sequences[blockIdx.y];
    const int head = blockIdx.x / 2, half = blockIdx.x % 2;
    int first_chunk = 0;
    for (int index = 0; index < blockIdx.y; index++) first_chunk += chunks_of(job.step->sequences[index]);
    Ring<SLOTS> keys{shared.key_barriers}, values{shared.value_barriers};
    await_inputs();

    if (warp() == WARPS) {
        auto fill = [](Ring<SLOTS>& ring, auto* slots, const auto* from) {
            ring.fill<sizeof(*from) / 16>(reinterpret_cast<uint4*>(slots + ring.slot),
                                          reinterpret_cast<const uint4*>(from), 1);
        };
        for (int chunk = first_chunk; chunk < first_chunk + chunks_of(sequence); chunk++) {
            fill(keys, shared.keys, job.key_chunks + chunk * KEY_HEADS + key_head(head));
            fill(values, shared.values, job.value_chunks + chunk * VALUE_HEADS + head);
        }
        return finish_filling();
    }

    State& state = job.state(sequence.slot, head);
    const int first_element = (half * WARPS + warp()) * 16;
    auto stored = [&](int i) {
        return reinterpret_cast<float2*>(
            &state.matrix[first_element + lane() / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane() % 4 * 2]);
    };
    float matrix[SIZE / 2] = {};
    uint2 sums = half == 0 ? renew_history(job, sequence, head, state) : uint2{0, 0};
    if (sequence.start > 0) {
        UNROLL for (int i = 0; i < SIZE / 2; i += 2) matrix[i] = stored(i)->x, matrix[i + 1] = stored(i)->y;
        UNROLL for (float value : matrix) sums.x += __float_as_uint(value);
        settle(job.ledger, sums.x - (threadIdx.x == 0 ? state.sums[half] : 0));
    }
    for (int first = 0; first < sequence.rows; first += CHUNK) {
        keys.await_filled(), values.await_filled();
        float results[8] = {};
        scan_chunk(shared.keys[keys.slot], shared.values[values.slot], first_element, matrix, results);
        keys.release(), values.release();
        float* output = job.results + (u64(sequence.first_row + first) * VALUE_HEADS + head) * SIZE +
                        first_element + lane() / 4;
        UNROLL for (int i = 0; i < 8; i++) {
            if (first + row_of(i) < sequence.rows)
                output[row_of(i) * VALUE_HEADS * SIZE + i / 2 % 2 * 8] = results[i] * QUERY_SCALE;
        }
    }
    UNROLL for (int i = 0; i < SIZE / 2; i += 2) * stored(i) = {matrix[i], matrix[i + 1]};
    UNROLL for (float value : matrix) sums.y += __float_as_uint(value);
    settle(&shared.written_sum, sums.y);
    team_barrier<WARPS>();
    if (threadIdx.x == 0) state.sums[half] = shared.written_sum;
}
