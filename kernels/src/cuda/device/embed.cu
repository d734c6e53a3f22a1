// Looks up each row's token. One block for each row, which checks the whole strip that holds the token.
#include "lookup_formats.cuh"
#include "step.cuh"

struct Embed {
    const Step* step;
    const u32* last_sampled;
    Segment table;
    u32* ledger;
    float* output;
    float scale;
    int unused;
};

extern "C" __global__ void embed(const __grid_constant__ Embed job) {
    await_inputs();
    int row = blockIdx.x;
    if (row >= job.step->rows) return;
    u32 token = job.step->row(row).token;
    if (token == LAST_SAMPLED) token = job.last_sampled[job.step->sequence_of(row).slot];
    const uint4* strip = job.table.tile<FORMAT>(token / STRIP_ROWS, 0);

    for (u32 piece = threadIdx.x; piece < job.table.strip_chunks * 16 / TILE_CHUNKS<FORMAT>;
         piece += blockDim.x) {
        Piece pairs;
        open_span<FORMAT>(strip + piece / 16 * TILE_CHUNKS<FORMAT>, token % STRIP_ROWS, piece / 4 % 4)
            .decode(piece % 4, pairs);
        float2* output = reinterpret_cast<float2*>(job.output + u64(row) * TILES * TILE_COLUMNS) + piece * 8;
        UNROLL for (int i = 0; i < 8; i++) {
            float2 values = job.table.scaled<FORMAT>(pairs[i].wide());
            output[i] = {values.x * job.scale, values.y * job.scale};
        }
    }
    if (!CHECKED) return;
    u32 balance = threadIdx.x == 0 ? -job.table.sums[token / STRIP_ROWS] : 0;
    _Pragma("unroll 8") for (int chunk = threadIdx.x; chunk < TILES * TILE_CHUNKS<FORMAT>;
                             chunk += blockDim.x) {
        balance += word_sum(strip[chunk]);
    }
    settle(job.ledger, balance);
}
