// How the ranks of a tensor split pass values within their kernels. Each writes to the others' inboxes, which
// are in their own memory or in the host's, and watches its own.
//
// A letter is two values, each in one 8-byte word with the exchange's number, so that it needs no fence. A
// prompt's rows go bare instead, and one letter follows each of them.
#pragma once
#include "step.cuh"

constexpr int MAX_RANKS = 8;
// Ranks start a step together, so this is far more than one of them can fall behind.
constexpr u64 PATIENCE_NANOSECONDS = 20'000'000'000;

struct Exchange {
    const Step* step;
    u8 *to[MAX_RANKS], *from[MAX_RANKS];  // by rank: its place for this one, and this one's for it
    u64 second_half;                      // sums use the two halves of a place in turn
    u64 rows_start;                       // within a half; the letters come first
    float *values, *last;
    u32 *sum, *alarm, *gave_up;  // the alarm is for this rank's own part
    int rank, ranks, pitch, width;
    int index;  // among the step's exchanges
    int stages;
    int shares[MAX_RANKS];
    float* logits;
    int logits_pitch, impatient;

    INLINE u32 number() const { return step->exchanges + index + 1; }
};

INLINE void send(uint4* letter, float2 values, u32 number) {
    asm volatile("st.volatile.v4.u32 [%0], {%1, %3, %2, %3};" ::"l"(letter), "r"(__float_as_uint(values.x)),
                 "r"(__float_as_uint(values.y)), "r"(number)
                 : "memory");
}

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Once one wait has given up, so do all.
INLINE float2 receive(const Exchange& job, const uint4* letter, u32 number) {
    uint4 words;
    for (u64 tries = 1, since = 0;; tries++) {
        asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(letter)
                     : "memory");
        if (words.y == number && words.w == number) break;
        if (tries % 64 != 0) continue;
        if (since == 0) since = nanoseconds();
        if (nanoseconds() - since > PATIENCE_NANOSECONDS >> job.impatient) *job.gave_up = 1;
        if (*const_cast<volatile u32*>(job.gave_up)) break;
    }
    return {__uint_as_float(words.x), __uint_as_float(words.z)};
}

// Like `await_inputs`, but the next kernel is not let in yet: while it waited, it would hold the processors
// that another rank on this card needs in order to answer.
INLINE void await_inputs_alone() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
