// All of a prompt's DeltaNet that does not depend on the state. One block for each chunk and key head. A warp
// convolves each of its query, key and values, and then each value's warp works out that head's matrices.
#include "delta.cuh"

struct Shared {
    KeyChunk tiles;
    float products[2][CHUNK][CHUNK + 1];  // each row's query, and its key, times each row's key
    float decays[REPEATS][CHUNK], betas[REPEATS][CHUNK];
};

// Each lane has four channels. Rows past the end become zeros.
INLINE void convolve_head(const Delta& job, const Sequence& sequence, int first, int head, int part,
                          HeadTile& tile, HeadTile* copy) {
    int channel = first_channel(head, part) + 4 * lane();
    const State& state = job.state(sequence.slot, head);
    float4 inputs[CHUNK + TAPS - 1], taps[4];
    UNROLL for (int i = 0; i < 4; i++) taps[i] = job.taps[channel + i];
    UNROLL for (int i = 0; i < CHUNK + TAPS - 1; i++) {
        int row = first + i - (TAPS - 1);
        const float* from = row < 0 ? state.history[i % (TAPS - 1)][part] + 4 * lane()
                                    : job.row(sequence.first_row + row) + channel;
        inputs[i] = (row >= 0 || sequence.start > 0) && row < sequence.rows
                        ? *reinterpret_cast<const float4*>(from)
                        : float4{};
    }
    UNROLL for (int row = 0; row < CHUNK; row++) {
        float mixed[4], squares = 0;
        UNROLL for (int i = 0; i < 4; i++) {
            auto input = [&](int age) { return (&inputs[row + age].x)[i]; };
            mixed[i] =
                first + row < sequence.rows ? convolve(taps[i], input(0), input(1), input(2), input(3)) : 0;
            squares = fmaf(mixed[i], mixed[i], squares);
        }
        float scale = part == VALUE ? 1 : rsqrtf(across_lanes(squares, Add()) + 1e-6f);
        uint2 packed = {pack(mixed[0] * scale, mixed[1] * scale), pack(mixed[2] * scale, mixed[3] * scale)};
        int at = head_chunk(row, lane() / 2) * 2 + lane() % 2;
        reinterpret_cast<uint2*>(tile)[at] = packed;
        if (copy) reinterpret_cast<uint2*>(*copy)[at] = packed;
    }
}

INLINE void multiply_by_keys(const HeadTile& rows, const HeadTile& keys,
                             float (&products)[CHUNK][CHUNK + 1]) {
    float sums[8] = {};
    UNROLL for (int chunk = 0; chunk < SIZE / 8; chunk += 2) {
        uint4 left = load_fragments(rows + head_chunk(lane() % 16, chunk + lane() / 16));
        uint4 right = load_fragments(keys + head_chunk(lane() / 16 * 8 + lane() % 8, chunk + lane() / 8 % 2));
        mma(sums, left, right.x, right.y);
        mma(sums + 4, left, right.z, right.w);
    }
    UNROLL for (int i = 0; i < 8; i++) {
        products[lane() / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane() % 4 * 2 + i % 2] = sums[i];
    }
}

// Each of 16 lanes has one column of both matrices, and finds that of `solve` by forward substitution.
INLINE void make_matrices(const Shared& shared, int repeat, ValueChunk& out) {
    const float *decays = shared.decays[repeat], *betas = shared.betas[repeat];
    const int column = lane();
    float solved[CHUNK], total = 0, since = 1;
    UNROLL for (int row = 0; row < CHUNK; row++) {
        // `since` is the decay from the column's row to this one. The solution is found without it.
        if (row > column) since *= decays[row];
        float sum = row == column;
        UNROLL for (int earlier = 0; earlier < row; earlier++) {
            sum = fmaf(-shared.products[KEY][row][earlier], solved[earlier], sum);
        }
        solved[row] = sum * betas[row];
        out.solve[row][column] = pack(solved[row] * since, 0);
        out.mix[row][column] = pack(row >= column ? shared.products[QUERY][row][column] * since : 0, 0);
        total = row == 0 ? decays[0] : row <= column ? total * decays[row] : total;
    }
    out.decay[column] = total;
    out.fade[column] = since;
}

extern "C" __global__ void __launch_bounds__((2 + REPEATS) * 32)
    delta_chunks(const __grid_constant__ Delta job) {
    __shared__ __align__(128) Shared shared;
    int index = 0, first = blockIdx.x;
    for (; first >= chunks_of(job.step->sequences[index]); index++)
        first -= chunks_of(job.step->sequences[index]);
    first *= CHUNK;
    const Sequence sequence = job.step->sequences[index];
    const int part = min(warp(), VALUE), repeat = warp() - part, head = value_head(blockIdx.y, repeat);
    KeyChunk& key_chunk = job.key_chunks[blockIdx.x * KEY_HEADS + blockIdx.y];
    ValueChunk& value_chunk = job.value_chunks[blockIdx.x * VALUE_HEADS + head];
    await_inputs();

    if (part == VALUE && lane() < CHUNK) {
        bool real = first + lane() < sequence.rows;
        int row = sequence.first_row + first + lane();
        shared.decays[repeat][lane()] =
            real ? decay_of(job.rate[head], job.row(row)[ALPHAS + head] + job.bias[head]) : 1;
        shared.betas[repeat][lane()] = real ? sigmoid(job.row(row)[BETAS + head]) : 0;
    }
    HeadTile& tile = part == VALUE ? value_chunk.values : part == KEY ? key_chunk.keys : key_chunk.queries;
    HeadTile* copy = part == VALUE ? nullptr : part == KEY ? &shared.tiles.keys : &shared.tiles.queries;
    convolve_head(job, sequence, first, head, part, tile, copy);
    __syncthreads();
    if (part != VALUE) multiply_by_keys(*copy, shared.tiles.keys, shared.products[part]);
    __syncthreads();
    if (part == VALUE && lane() < CHUNK) make_matrices(shared, repeat, value_chunk);
}
