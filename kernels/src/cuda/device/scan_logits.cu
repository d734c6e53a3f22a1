// The first half of sampling. One block for each of SLICES slices of the vocabulary, and each draw.
#include "sampling.cuh"

extern "C" __global__ void scan_logits(const __grid_constant__ Sample job) {
    await_inputs();
    if (blockIdx.y >= job.step->draw_count) return;
    const Draw draw = job.step->draws[blockIdx.y];
    if (job.unsteered && !draw.offsets) return;
    const float* logits = job.logits + u64(blockIdx.y) * job.pitch;
    int size = (job.vocab + SLICES - 1) / SLICES;
    int first = blockIdx.x * size + threadIdx.x, end = min(job.vocab, (blockIdx.x + 1) * size);

    Slice slice = {};
    _Pragma("unroll 8") for (int token = first; token < end; token += blockDim.x) {
        slice.likeliest = max(slice.likeliest, ranked(logits[token], token));
    }
    slice.likeliest = across_block(slice.likeliest, Max());
    for (int token = first; token < end; token += blockDim.x) {
        float logit = logits[token], below = logit - value_of(slice.likeliest);
        slice.logits_sum += __float_as_uint(logit);
        slice.total += fmaf(logit, 0, expf(below));
        if (draw.temperature > 0) {
            slice.tempered_total += expf(below / draw.temperature);
            slice.luckiest =
                max(slice.luckiest, ranked(below / draw.temperature + gumbel(draw, token), token));
        }
    }
    slice.total = across_block(slice.total, Add());
    if (draw.logprobs >= 0) slice.logits_sum = across_block(slice.logits_sum, Add());
    if (draw.temperature > 0) {
        slice.tempered_total = across_block(slice.tempered_total, Add());
        slice.luckiest = across_block(slice.luckiest, Max());
    }
    if (threadIdx.x == 0) job.slices[blockIdx.y * SLICES + blockIdx.x] = slice;
}
