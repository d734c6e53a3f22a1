// What the kernels share that take a prompt's rows to their experts and back.
//
// Each choice of each row becomes one entry. An expert's entries are consecutive and start at a multiple
// of 8. Their order within it is left to chance, and no result depends on it.
#pragma once
#include "operand.cuh"

struct Placed {
    int expert;
    float weight;
    int rank;  // among the expert's entries
};

struct Dispatch {
    Normed normed;
    Operand gathered;
    const float* logits;
    Placed* placed;  // by row and choice
    int* counts;     // by expert; zero between uses
    int* starts;     // each expert's first entry
    Group* groups;   // for each set, `most_groups` of them
    int* group_counts;
    const float* results;  // by entry
    float* residual;
    int logits_pitch, rows;
    int first_set_experts;
    int group_rows[2];
    int most_groups;
};
