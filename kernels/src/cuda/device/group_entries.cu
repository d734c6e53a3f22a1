// Gives each expert its entries, and cuts them into groups for the matrix kernel. One warp does it all.
#include "dispatch.cuh"

// The sum over the lanes before this one, added to `total`, which then takes in all lanes.
INLINE int take(int amount, int& total) {
    int through = amount;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, through, step);
        if (lane() >= step) through += earlier;
    }
    int start = total + through - amount;
    total += __shfl_sync(ALL_LANES, through, 31);
    return start;
}

extern "C" __global__ void group_entries(const __grid_constant__ Dispatch job) {
    await_inputs();
    int entries = 0;
    for (int set = 0; set < 2; set++) {
        int first = set ? job.first_set_experts : 0,
            end = set ? EXPERTS + CHOICES - USED : job.first_set_experts;
        int groups = 0, size = job.group_rows[set];
        for (int expert = first + lane(); expert - int(lane()) < end; expert += 32) {
            int count = expert < end ? job.counts[expert] : 0;
            int start = take((count + 7) / 8 * 8, entries);
            Group* group = job.groups + set * job.most_groups + take((count + size - 1) / size, groups);
            for (int done = 0; done < count; done += size)
                *group++ = {expert - first, start + done, start + min(count, done + size)};
            if (expert < end) job.starts[expert] = start, job.counts[expert] = 0;
        }
        if (lane() == 0) job.group_counts[set] = groups;
    }
}
