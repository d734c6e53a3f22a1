// Norms and turns a prompt's heads, and puts its keys and values in the cache. One warp for each head.
#include "attention.cuh"

extern "C" __global__ void prefill_heads(const __grid_constant__ Attention job) {
    int row = blockIdx.x, index = blockIdx.y * (blockDim.x / 32) + warp();
    Sequence sequence = job.step->sequence_of(row);
    int position = position_of(sequence, row);
    u32 page = job.step->pages(sequence)[position / PAGE_TOKENS];
    await_inputs();
    if (index >= QUERY_HEADS + 2 * KV_HEADS) return;
    Head head(job, row, index);
    if (index < QUERY_HEADS) {
        u32* query = job.queries + (u64(row) * QUERY_HEADS + index) * HEAD_SLABS * 32;
        UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) query[slab * 32 + lane()] = head.pairs[slab];
    } else {
        head.cache(job, page, (index - QUERY_HEADS) % KV_HEADS, (index - QUERY_HEADS) / KV_HEADS,
                   position % PAGE_TOKENS);
    }
}
