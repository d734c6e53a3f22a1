// Merges the splits of `plain_attention`, in order. One block for each row and head.
#include "plain_attention.cuh"

extern "C" __global__ void plain_merge(const __grid_constant__ Attention job) {
    await_inputs();
    const int row = job.audit ? job.audited_row : blockIdx.x,
              head = job.audit ? job.audited_head : blockIdx.y;
    if (row >= job.step->rows) return;
    const Sequence sequence = job.step->sequence_of(row);
    const int position = position_of(sequence, row), column = 2 * threadIdx.x;
    const int splits = min(job.splits, position / ROUND_TOKENS + 1);
    auto of = [&](int split) { return partial(job, blockIdx.x, job.audit ? head % GROUP : head, split); };
    float most = -1e30f, total = 0;
    float2 pair = {0, 0};
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) most = fmaxf(most, of(split)[HEAD_SIZE]);
    _Pragma("unroll 8") for (int split = 0; split < splits; split++) {
        const float weight = exp2f(of(split)[HEAD_SIZE] - most);
        total += of(split)[HEAD_SIZE + 1] * weight;
        pair = {pair.x + of(split)[column] * weight, pair.y + of(split)[column + 1] * weight};
    }
    if (!job.audit) return finish(job, row, head, column, pair, total);
    UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int kind = 0; kind < 2; kind++) {
            const Token token(job, job.step->pages(sequence), position, head / GROUP, kind);
            job.audit[kind * HEAD_SIZE + column + i] =
                token.value(token.word((column + i) / Token::WORD_VALUES), (column + i) % Token::WORD_VALUES);
        }
        job.audit[2 * HEAD_SIZE + column + i] = (i ? pair.y : pair.x) / total;
    }
}
