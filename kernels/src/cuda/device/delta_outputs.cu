// Norms and gates a prompt's DeltaNet results. One warp for each row and pair of heads, which is one tile.
#include "delta.cuh"

extern "C" __global__ void delta_outputs(const __grid_constant__ Delta job) {
    const int row = blockIdx.x, first = (blockIdx.y * (blockDim.x / 32) + warp()) * TILE_COLUMNS;
    await_inputs();
    if (first >= VALUE_HEADS * SIZE) return;
    float2 results[4] = {}, gates[4] = {}, weights[4];
    UNROLL for (int i = 0; i < 4; i++) {
        int column = first + column_at<true>(lane() * 8 + 2 * i);
        weights[i] = *reinterpret_cast<const float2*>(job.norm + column % SIZE);
        if (column >= VALUE_HEADS * SIZE) continue;
        results[i] = *reinterpret_cast<const float2*>(job.results + u64(row) * VALUE_HEADS * SIZE + column);
        gates[i] = *reinterpret_cast<const float2*>(job.row(row) + GATES + column);
    }
    float scales[2];
    UNROLL for (int head = 0; head < 2; head++) {
        float2 a = results[2 * head], b = results[2 * head + 1];
        scales[head] =
            rsqrtf(across_lanes(a.x * a.x + a.y * a.y + b.x * b.x + b.y * b.y, Add()) / SIZE + job.epsilon);
    }
    *reinterpret_cast<uint4*>(job.output.at<true>(row, first + lane() * 8)) = each_word([&](int i) {
        return pack(results[i].x * scales[i / 2] * weights[i].x * silu(gates[i].x),
                    results[i].y * scales[i / 2] * weights[i].y * silu(gates[i].y));
    });
}
