// Looks up each row's token. One block for each row, which checks the whole strip that holds the token.
#include "lookup_formats.cuh"
#include "step.cuh"

struct Embed {
    const Step* step;
    const u32* last_sampled;
    const uint4* tiles;
    const u32* sums;
    u32* ledger;
    float* output;
    float scale;
    int unused;
};

extern "C" __global__ void embed(const __grid_constant__ Embed job) {
    constexpr int TILE_CHUNKS = FORMAT::BYTES * STRIP_ROWS / 16;
    await_inputs();
    int row = blockIdx.x;
    if (row >= job.step->rows) return;
    u32 token = job.step->row(row).token;
    if (token == LAST_SAMPLED) token = job.last_sampled[job.step->sequence_of(row).slot];
    const uint4* strip = job.tiles + u64(token / STRIP_ROWS) * TILES * TILE_CHUNKS;

    for (u32 piece = threadIdx.x; piece < TILES * 16; piece += blockDim.x) {
        Piece pairs;
        FORMAT(Span{strip + piece / 16 * TILE_CHUNKS, token % STRIP_ROWS, piece / 4 % 4})
            .decode(piece % 4, pairs);
        float2* output = reinterpret_cast<float2*>(job.output + u64(row) * TILES * TILE_COLUMNS) + piece * 8;
        UNROLL for (int i = 0; i < 8; i++) {
            output[i] = {unpack(pairs[i]).x * job.scale, unpack(pairs[i]).y * job.scale};
        }
    }
    if (!CHECKED) return;
    u32 balance = threadIdx.x == 0 ? -job.sums[token / STRIP_ROWS] : 0;
    _Pragma("unroll 8") for (int chunk = threadIdx.x; chunk < TILES * TILE_CHUNKS; chunk += blockDim.x) {
        balance += word_sum(strip[chunk]);
    }
    settle(job.ledger, balance);
}
