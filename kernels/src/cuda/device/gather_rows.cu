// Norms a row into each of its entries. One block for each row.
#include "dispatch.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32) gather_rows(const __grid_constant__ Dispatch job) {
    __shared__ float tile_squares[TILES];
    normalize_row<true, TILES, WARPS>(job.normed, blockIdx.x, tile_squares, [&](int place, uint4 values) {
        Placed own = job.placed[blockIdx.x * CHOICES + min(lane(), CHOICES - 1u)];
        int entry = job.starts[own.expert] + own.rank;
        UNROLL for (int choice = 0; choice < CHOICES; choice++) {
            *reinterpret_cast<uint4*>(job.gathered.at<true>(__shfl_sync(ALL_LANES, entry, choice), place)) =
                values;
        }
    });
}
