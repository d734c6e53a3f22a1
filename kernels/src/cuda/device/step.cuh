// What the host sends for each step and gets back. `step.rs` has the same structures.
#pragma once
#include "ptx.cuh"

constexpr int PAGE_TOKENS = 64;
constexpr int MAX_SEQUENCES = 16;
constexpr int MAX_TOP_LOGPROBS = 20;
constexpr u32 LAST_SAMPLED = 0xffffffff;

struct Sequence {
    int first_row, rows;
    int start;  // the position of the first row
    int slot;
    int pages;  // where its page table starts in the step's tail
    int guesses;
};

struct Draw {
    u64 noise_key;
    const float* offsets;  // null unless it is steered
    int slot;              // -1 unless it is the slot's last
    float temperature;
    u32 top_k;
    float top_p, min_p;
    int logprobs;  // how many alternatives, or -1
};

struct Drawn {
    u32 token, finite, logits_sum;
    float logprob, most, log_total;
    u32 top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
};

// In the host's memory. One word for each entry of the ledger follows it.
struct Results {
    Drawn drawn[MAX_SEQUENCES];
};

struct Row {
    u32 token;
    int sequence;
};

// Followed by its tail: a `Row` for each row, and then the page tables.
struct Step {
    Results* results;
    int rows, sequence_count, draw_count;
    u32 exchanges;  // between ranks, before this step
    int drawn_rows[MAX_SEQUENCES];
    Draw draws[MAX_SEQUENCES];
    Sequence sequences[MAX_SEQUENCES];

    INLINE Row row(int index) const { return reinterpret_cast<const Row*>(this + 1)[index]; }
    INLINE Sequence sequence_of(int index) const { return sequences[row(index).sequence]; }
    INLINE const u32* pages(const Sequence& sequence) const {
        return reinterpret_cast<const u32*>(this + 1) + sequence.pages;
    }
};

// Adds a warp's words to an entry of the ledger whose value the host wants.
INLINE void tally(u32* entry, u32 words) {
    words = across_lanes(words, Add());
    if (lane() == 0) atomicAdd(entry, words);
}

// The row after which recurrent state is kept.
INLINE int last_sure_row(const Sequence& sequence) {
    return sequence.first_row + sequence.rows - sequence.guesses - 1;
}

INLINE int position_of(const Sequence& sequence, int row) {
    return sequence.start + row - sequence.first_row;
}
