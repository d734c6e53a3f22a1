// Attention with no tensor cores, for old cards, for audits, and in place of a kernel that has failed one.
//
// A block takes one row, one key-value head with its group of queries, and every `splits`-th round of 128
// tokens. In a round each thread scores one token, and then gathers one word of every token's value.
#include "plain_attention.cuh"

constexpr int THREADS = ROUND_TOKENS, WORDS = 4 * Token::CHUNKS;

extern "C" __global__ void __launch_bounds__(THREADS) plain_attention(const __grid_constant__ Attention job) {
    __shared__ float2 queries[GROUP][32 * HEAD_SLABS];
    __shared__ float weights[GROUP][THREADS], most[GROUP], total[GROUP], shrink[GROUP];
    await_inputs();
    const int row = job.audit ? job.audited_row : blockIdx.x, split = blockIdx.y;
    const int kv_head = job.audit ? job.audited_head / GROUP : blockIdx.z;
    if (row >= job.step->rows) return;
    const Sequence sequence = job.step->sequence_of(row);
    const u32* pages = job.step->pages(sequence);
    const int length = position_of(sequence, row) + 1;
    if (split * THREADS >= length) return;
    for (int query = warp(); query < GROUP; query += THREADS / 32) {
        float2 pairs[HEAD_SLABS];
        read_head(job, row, kv_head * GROUP + query, pairs);
        UNROLL for (int slab = 0; slab < HEAD_SLABS; slab++) queries[query][32 * slab + lane()] = pairs[slab];
        most[query] = -1e30f, total[query] = 0;
    }

    float sums[GROUP][Token::WORD_VALUES] = {};
    u32 balance = 0;
    for (int start = split * THREADS; start < length; start += gridDim.y * THREADS) {
        __syncthreads();
        const int count = min(THREADS, length - start);
        float scores[GROUP] = {};
        if (threadIdx.x < count) {
            const Token key(job, pages, start + threadIdx.x, kv_head, KEYS);
            balance -= key.sum + Token(job, pages, start + threadIdx.x, kv_head, VALUES).sum;
            _Pragma("unroll 2") for (int at = 0; at < Token::CHUNKS; at++) {
                const uint4 chunk = key.chunk(at);
                balance += word_sum(chunk);
                UNROLL for (int i = 0; i < 4 * Token::WORD_VALUES; i++) {
                    float value = key.value(word(chunk, i / Token::WORD_VALUES), i % Token::WORD_VALUES);
                    UNROLL for (int query = 0; query < GROUP; query++) {
                        const float* own = &queries[query][0].x + at * 4 * Token::WORD_VALUES;
                        scores[query] = fmaf(own[i], value, scores[query]);
                    }
                }
            }
        }
        UNROLL for (int query = 0; query < GROUP; query++) {
            weights[query][threadIdx.x] =
                threadIdx.x < count ? scores[query] * float(SCORE_SCALE) : -INFINITY;
        }
        __syncthreads();
        for (int query = warp(); query < GROUP; query += THREADS / 32) {
            float largest = most[query], sum = 0;
            for (int i = lane(); i < THREADS; i += 32) largest = fmaxf(largest, weights[query][i]);
            largest = across_lanes(largest, Max());
            for (int i = lane(); i < THREADS; i += 32)
                sum += weights[query][i] = exp2f(weights[query][i] - largest);
            sum = across_lanes(sum, Add());
            if (lane() == 0) {
                shrink[query] = exp2f(most[query] - largest);
                total[query] = total[query] * shrink[query] + sum, most[query] = largest;
            }
        }
        __syncthreads();
        if (threadIdx.x >= WORDS) continue;
        UNROLL for (int query = 0; query < GROUP; query++) {
            UNROLL for (float& sum : sums[query]) sum *= shrink[query];
        }
        _Pragma("unroll 8") for (int token = 0; token < count; token++) {
            const Token value(job, pages, start + token, kv_head, VALUES);
            const u32 own = value.word(threadIdx.x);
            balance += own;
            UNROLL for (int i = 0; i < Token::WORD_VALUES; i++) {
                UNROLL for (int query = 0; query < GROUP; query++) {
                    sums[query][i] = fmaf(weights[query][token], value.value(own, i), sums[query][i]);
                }
            }
        }
    }
    settle(job.ledger, balance);

    UNROLL for (int query = 0; query < GROUP; query++) {
        float* kept = partial(job, blockIdx.x, blockIdx.z * GROUP + query, split);
        UNROLL for (int i = 0; i < Token::WORD_VALUES; i += 2) {
            const int column = threadIdx.x * Token::WORD_VALUES + i;
            const float2 pair = {sums[query][i], sums[query][i + 1]};
            if (column >= HEAD_SIZE) continue;
            if (job.splits == 0) finish(job, row, kv_head * GROUP + query, column, pair, total[query]);
            if (job.splits > 0) *reinterpret_cast<float2*>(kept + column) = pair;
        }
        if (job.splits > 0 && threadIdx.x == 0)
            kept[HEAD_SIZE] = most[query], kept[HEAD_SIZE + 1] = total[query];
    }
}
