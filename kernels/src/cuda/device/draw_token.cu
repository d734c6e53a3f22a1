// The second half of sampling. One block for each draw.
//
// With no filter, the slices already hold the answer. Otherwise they give a floor under the threshold; the
// logits above it are collected, and the threshold is found among those by bisection. Masses are summed as
// integers, so the order in which candidates were collected does not matter.
#include "sampling.cuh"

// The tokens whose logits reach a floor.
struct Candidates {
    u64* list;
    int count;

    INLINE Candidates(const Sample& job, float floor) : list(job.candidates + u64(blockIdx.x) * job.pitch) {
        __shared__ int collected;
        __syncthreads();
        if (threadIdx.x == 0) collected = 0;
        __syncthreads();
        const float4* logits = reinterpret_cast<const float4*>(job.logits + u64(blockIdx.x) * job.pitch);
        constexpr int BATCH = 8;
        for (int first = threadIdx.x; first * 4 < job.vocab; first += BATCH * blockDim.x) {
            float4 batch[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) batch[i] =
                logits[min(first + i * blockDim.x, job.pitch / 4 - 1)];
            UNROLL for (int i = 0; i < 4 * BATCH; i++) {
                int token = (first + i / 4 * blockDim.x) * 4 + i % 4;
                float logit = (&batch[i / 4].x)[i % 4];
                if (logit >= floor && token < job.vocab)
                    list[atomicAdd(&collected, 1)] = ranked(logit, token);
            }
        }
        __syncthreads();
        count = collected;
    }

    template <typename Combine, typename Map>
    INLINE u64 fold(Combine combine, Map map) const {
        u64 result = 0;
        _Pragma("unroll 4") for (int index = threadIdx.x; index < count; index += blockDim.x) {
            result = combine(result, u64(map(list[index])));
        }
        return across_block(result, combine);
    }

    template <typename Weigh>
    INLINE u64 mass_from(u32 order, Weigh weigh) const {
        return fold(Add(),
                    [&](u64 candidate) { return candidate >> 32 >= order ? weigh(value_of(candidate)) : 0; });
    }

    // The highest threshold from `low` to `high` at which the candidates that reach it weigh `needed`.
    template <typename Weigh>
    INLINE float threshold(float low, float high, u64 needed, Weigh weigh) const {
        u32 reached = order_of(low), limit = order_of(high);
        while (reached < limit) {
            u32 middle = reached + (limit - reached + 1) / 2;
            if (mass_from(middle, weigh) >= needed) {
                reached = middle;
            } else {
                limit = middle - 1;
            }
        }
        return value_at(reached);
    }
};

// A logit that at least `count` tokens reach: the largest of the slice that ranks there.
INLINE float floor_for(const Slice* slices, u64 own, u32 count) {
    u32 above = 0;
    for (int other = 0; own != 0 && other < SLICES; other++) above += slices[other].likeliest > own;
    u64 found = across_block(above + 1 == count ? own : 0, Max());
    return found ? value_of(found) : -INFINITY;
}

INLINE u32 draw_filtered(const Sample& job, const Draw& draw, float floor, float most, float tempered_total) {
    constexpr float ONE = 0x1p32f;
    auto weigh = [&](float logit) { return u64(__expf(__fdividef(logit - most, draw.temperature)) * ONE); };
    float least = draw.min_p > 0 ? most + draw.temperature * logf(draw.min_p) : -INFINITY;
    if (draw.top_k == 0) {
        float light = most + draw.temperature * fminf(0, logf(tempered_total * (1 - draw.top_p) / job.vocab));
        floor = fmaxf(least, light);
    }
    Candidates candidates(job, floor);
    if (draw.top_k > 0) floor = candidates.threshold(floor, most, draw.top_k, [](float) { return u64(1); });
    if (draw.top_p < 1) {
        float total = draw.top_k > 0 ? candidates.mass_from(order_of(floor), weigh) : tempered_total * ONE;
        floor = candidates.threshold(floor, most, total * draw.top_p, weigh);
    }
    floor = fmaxf(floor, least);
    return token_of(candidates.fold(Max(), [&](u64 candidate) {
        float logit = value_of(candidate);
        u32 token = token_of(candidate);
        return logit >= floor ? ranked((logit - most) / draw.temperature + gumbel(draw, token), token) : 0;
    }));
}

extern "C" __global__ void __launch_bounds__(512, 1) draw_token(const __grid_constant__ Sample job) {
    await_inputs();
    if (blockIdx.x >= job.step->draw_count) return;
    const Draw draw = job.step->draws[blockIdx.x];
    Drawn& drawn = job.step->results->drawn[blockIdx.x];
    const Slice* slices = job.slices + blockIdx.x * SLICES;
    const Slice own = threadIdx.x < SLICES ? slices[threadIdx.x] : Slice{};
    const bool filled = own.likeliest != 0;

    u64 likeliest = across_block(own.likeliest, Max());
    float most = value_of(likeliest), below = value_of(own.likeliest) - most;
    float total = across_block(filled ? own.total * expf(below) : own.total, Add());
    bool finite = total == total;
    u32 token = finite ? token_of(likeliest) : 0;
    if (finite && draw.temperature > 0) {
        below /= draw.temperature;
        if (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0) {
            float tempered_total = across_block(filled ? own.tempered_total * expf(below) : 0, Add());
            token =
                draw_filtered(job, draw, floor_for(slices, own.likeliest, draw.top_k), most, tempered_total);
        } else {
            u64 luckiest = ranked(below + value_of(own.luckiest), token_of(own.luckiest));
            token = token_of(across_block(filled ? luckiest : 0, Max()));
        }
    }
    if (threadIdx.x == 0) job.last_sampled[draw.slot] = drawn.token = token, drawn.finite = finite;
    if (!finite || draw.logprobs < 0) return;

    auto logprob = [&](float logit) { return logit - most - logf(total); };
    u32 logits_sum = across_block(own.logits_sum, Add());
    if (threadIdx.x == 0)
        drawn.logits_sum = logits_sum,
        drawn.logprob = logprob(job.logits[u64(blockIdx.x) * job.pitch + token]);
    if (draw.logprobs == 0) return;
    Candidates candidates(job, floor_for(slices, own.likeliest, draw.logprobs));
    u64 last = ~0ull;
    for (int rank = 0; rank < draw.logprobs; rank++) {
        last = candidates.fold(Max(), [&](u64 candidate) { return candidate < last ? candidate : 0; });
        if (threadIdx.x == 0)
            drawn.top_tokens[rank] = token_of(last), drawn.top_logprobs[rank] = logprob(value_of(last));
    }
}
