// RMS norm from a buffer to an operand. One block for each row.
#include "operand.cuh"

struct Normalize {
    Normed normed;
    Operand output;
    const int* rows;
};

extern "C" __global__ void __launch_bounds__(WARPS * 32) normalize(const __grid_constant__ Normalize job) {
    __shared__ float tile_squares[TILES];
    int row = blockIdx.x;
    if (row >= *job.rows) return await_inputs();
    normalize_row<PROMPT, TILES, WARPS>(job.normed, row, tile_squares, [&](int place, uint4 values) {
        *reinterpret_cast<uint4*>(job.output.at<PROMPT>(row, place)) = values;
    });
}
