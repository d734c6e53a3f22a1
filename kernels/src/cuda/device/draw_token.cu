// The second half of sampling. One block for each draw.
//
// With no filter, the slices already hold the answer. Otherwise a few candidates around the threshold are
// collected, and it is found among those by bisection. Masses are summed as integers, so the order in which
// they were collected does not matter.
#include "sampling.cuh"

constexpr int THREADS = 512;

// Calls `visit` with each of the draw's logits and its token.
template <typename Visit>
INLINE void each_logit(const Sample& job, Visit visit) {
    const float4* logits = reinterpret_cast<const float4*>(job.logits + u64(blockIdx.x) * job.pitch);
    constexpr int BATCH = 8;
    for (int first = threadIdx.x; first * 4 < job.vocab; first += BATCH * THREADS) {
        float4 batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) batch[i] = logits[min(first + i * THREADS, job.pitch / 4 - 1)];
        UNROLL for (int i = 0; i < 4 * BATCH; i++) {
            int token = (first + i / 4 * THREADS) * 4 + i % 4;
            if (token < job.vocab) visit((&batch[i / 4].x)[i % 4], token);
        }
    }
}

// The largest number from `low` to `high` that `holds` for, or else `low`.
template <typename Holds>
INLINE u32 bisect(u32 low, u32 high, Holds holds) {
    while (low < high) {
        u32 middle = low + (high - low + 1) / 2;
        if (holds(middle)) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

struct Candidates {
    u64* list;
    int count;

    template <typename Wanted>
    INLINE Candidates(const Sample& job, Wanted wanted) : list(job.candidates + u64(blockIdx.x) * job.pitch) {
        __shared__ int collected;
        __syncthreads();
        if (threadIdx.x == 0) collected = 0;
        __syncthreads();
        each_logit(job, [&](float logit, int token) {
            if (wanted(logit)) list[atomicAdd(&collected, 1)] = ranked(logit, token);
        });
        __syncthreads();
        count = collected;
    }

    template <typename Combine, typename Map>
    INLINE auto fold(Combine combine, Map map) const {
        decltype(map(0)) result = 0;
        for (int index = threadIdx.x; index < count; index += THREADS)
            result = combine(result, map(list[index]));
        return across_block(result, combine);
    }

    template <typename Weigh>
    INLINE u32 mass_from(u32 order, Weigh weigh) const {
        return fold(
            Add(), [&](u64 candidate) { return candidate >> 32 >= order ? weigh(value_of(candidate)) : 0u; });
    }

    // The highest logit among them such that those which reach it weigh `needed`, or else the lowest.
    template <typename Weigh>
    INLINE float threshold(u32 needed, Weigh weigh) const {
        u32 low = ~fold(Max(), [](u64 candidate) { return ~u32(candidate >> 32); });
        u32 high = fold(Max(), [](u64 candidate) { return u32(candidate >> 32); });
        return value_at(bisect(low, high, [&](u32 order) { return mass_from(order, weigh) >= needed; }));
    }
};

// A logit that at least `count` tokens reach: the largest of the slice that ranks there.
INLINE float floor_for(const Slice* slices, u64 own, u32 count) {
    u32 above = 0;
    for (int other = 0; own != 0 && other < SLICES; other++) above += slices[other].likeliest > own;
    u64 found = across_block(above + 1 == count ? own : 0, Max());
    return found ? value_of(found) : -INFINITY;
}

struct Filter {
    const Sample& job;
    const Draw& draw;
    float most;
    float unit;  // the mass of the likeliest token, if all together have 2^31

    INLINE float distance(float logit) const {
        return logit == most ? 0 : __fdividef(most - logit, draw.temperature);
    }
    INLINE u32 mass(float logit) const { return __float2uint_rn(__expf(-distance(logit)) * unit); }
    INLINE u32 needed(u32 total) const { return max(1u, u32(total * draw.top_p)); }
    INLINE float least() const {
        return draw.min_p > 0 ? most + draw.temperature * logf(draw.min_p) : -INFINITY;
    }

    INLINE u32 draw_among(const Candidates& candidates, float threshold) const {
        return token_of(candidates.fold(Max(), [&](u64 candidate) {
            float logit = value_of(candidate);
            u32 token = token_of(candidate);
            return logit >= threshold ? ranked((logit - most) / draw.temperature + gumbel(draw, token), token)
                                      : 0;
        }));
    }

    // For a draw with `top_k`, given a logit that at least so many tokens reach.
    INLINE u32 draw_from_top(float floor) const {
        Candidates candidates(job, [&](float logit) { return logit >= floor && logit > FORBIDDEN; });
        float threshold = candidates.threshold(draw.top_k, [](float) { return 1u; });
        if (draw.top_p < 1) {
            auto weigh = [&](float logit) { return mass(logit); };
            threshold = candidates.threshold(needed(candidates.mass_from(order_of(threshold), weigh)), weigh);
        }
        return draw_among(candidates, fmaxf(threshold, least()));
    }

    // The threshold of `top_p` over all tokens. A histogram narrows it down to one bin.
    INLINE float nucleus() const {
        constexpr int OWN = 4, BINS = OWN * THREADS;
        __shared__ u32 masses[BINS];
        auto bin_of = [&](float logit) { return BINS - 1 - u32(fminf(distance(logit) * 64, BINS - 1)); };
        UNROLL for (int i = 0; i < OWN; i++) masses[i * THREADS + threadIdx.x] = 0;
        __syncthreads();
        each_logit(job, [&](float logit, int) {
            if (u32 own = mass(logit)) atomicAdd(masses + bin_of(logit), own);
        });
        __syncthreads();
        auto mass_from = [&](u32 first) {
            u32 sum = 0;
            UNROLL for (u32 i = 0, bin = threadIdx.x; i < OWN; i++, bin += THREADS) {
                if (bin >= first) sum += masses[bin];
            }
            return across_block(sum, Add());
        };
        u32 total = mass_from(0), wanted = min(total, needed(total));
        u32 bin = bisect(0, BINS - 1, [&](u32 first) { return mass_from(first) >= wanted; });
        Candidates candidates(job, [&](float logit) { return bin_of(logit) == bin; });
        return candidates.threshold(wanted - mass_from(bin + 1), [&](float logit) { return mass(logit); });
    }

    // For a draw without `top_k`, given the token that would win with no filter.
    INLINE u32 draw_from_all(u32 unfiltered) const {
        // That token mostly passes the filters, which one sum can show.
        float own = job.logits[u64(blockIdx.x) * job.pitch + unfiltered], above = 0;
        float slope = fminf(__fdividef(1.44269504f, draw.temperature), 1e30f);
        if (draw.top_p < 1) {
            each_logit(
                job, [&](float logit, int) { above += logit > own ? fast_exp2((logit - most) * slope) : 0; });
            above = across_block(above, Add());
        }
        if (own >= least() && above * unit < draw.top_p * 0x1p31f) return unfiltered;
        float threshold = fmaxf(draw.top_p < 1 ? nucleus() : -INFINITY, least());
        return draw_among(Candidates(job, [&](float logit) { return logit >= threshold; }), threshold);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) draw_token(const __grid_constant__ Sample job) {
    await_inputs();
    if (blockIdx.x >= job.step->draw_count) return;
    const Draw draw = job.step->draws[blockIdx.x];
    Drawn& drawn = job.step->results->drawn[blockIdx.x];
    if (job.unsteered && !(draw.offsets && drawn.finite)) return;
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
        u64 luckiest = ranked(below + value_of(own.luckiest), token_of(own.luckiest));
        token = token_of(across_block(filled ? luckiest : 0, Max()));
        if (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0) {
            float tempered_total = across_block(filled ? own.tempered_total * expf(below) : 0, Add());
            Filter filter{job, draw, most, 0x1p31f / tempered_total};
            token = draw.top_k > 0 ? filter.draw_from_top(floor_for(slices, own.likeliest, draw.top_k))
                                   : filter.draw_from_all(token);
        }
    }
    if (threadIdx.x == 0) {
        drawn.token = token;
        if (draw.slot >= 0) job.last_sampled[draw.slot] = token;
        if (job.unsteered)
            drawn.logprob = job.unsteered[u64(blockIdx.x) * job.pitch + token] - drawn.most - drawn.log_total;
        if (!job.unsteered) drawn.finite = finite, drawn.most = most, drawn.log_total = logf(total);
    }
    if (!finite || draw.logprobs < 0 || job.unsteered) return;

    auto logprob = [&](float logit) { return logit - most - logf(total); };
    u32 logits_sum = across_block(own.logits_sum, Add());
    if (threadIdx.x == 0) {
        drawn.logits_sum = logits_sum;
        drawn.logprob = logprob(job.logits[u64(blockIdx.x) * job.pitch + token]);
    }
    if (draw.logprobs == 0) return;
    float floor = floor_for(slices, own.likeliest, draw.logprobs);
    Candidates candidates(job, [&](float logit) { return logit >= floor; });
    u64 last = ~0ull;
    for (int rank = 0; rank < draw.logprobs; rank++) {
        last = candidates.fold(Max(), [&](u64 candidate) { return candidate < last ? candidate : 0; });
        if (threadIdx.x != 0) continue;
        drawn.top_tokens[rank] = token_of(last);
        drawn.top_logprobs[rank] = logprob(value_of(last));
    }
}
