// Puts a batch's keys and values in the cache. One warp for each row and head.
#include "plain_attention.cuh"

extern "C" __global__ void plain_heads(const __grid_constant__ Attention job) {
    await_inputs();
    const int row = blockIdx.x, index = blockIdx.y;
    if (row >= job.step->rows) return;
    const Sequence sequence = job.step->sequence_of(row);
    const int position = position_of(sequence, row);
    float2 pairs[HEAD_SLABS];
    read_head(job, row, QUERY_HEADS + index, pairs);
    store_token(job, job.step->pages(sequence)[position / PAGE_TOKENS], index % KV_HEADS, index / KV_HEADS,
                position % PAGE_TOKENS, pairs);
}
