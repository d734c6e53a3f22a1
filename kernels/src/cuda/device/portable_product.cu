// Multiplies rows by a matrix in f32 and without tensor cores, in either phase.
//
// A job is 4 strips by one group of up to ROWS rows, and each warp has one strip. A lane sums the products of
// two rows of it over one quarter of each tile, in order, so a row's bits depend on neither its group nor
// ROWS.
#include "chosen.cuh"

struct Shared {
    float4 inputs[ROWS][TILE_COLUMNS / 4];  // in the order of a decode operand
    uint4 tiles[WARPS][SLOT_BYTES / 16];
#if ROUTED
    int experts[32];
#endif
};

// Each thread widens one pair of each row.
static_assert(WARPS * 64 == TILE_COLUMNS);
INLINE void stage_inputs(const Product& product, Shared& shared, Group group, int tile) {
    const u32 place = 2 * threadIdx.x;
    UNROLL for (int row = 0; row < ROWS; row++) {
        const f16* pair =
            product.input.at<PROMPT>(min(group.first + row, group.end - 1), tile * TILE_COLUMNS + place);
        reinterpret_cast<float2*>(shared.inputs[row])[place_of<false>(column_at<PROMPT>(place)) / 2] =
            unpack(*reinterpret_cast<const u32*>(pair));
    }
}

// Returns this lane's part of the tile's checksum.
template <typename Format>
INLINE u32 stage_tile(uint4* to, const uint4* from) {
    u32 sum = 0;
    each_own_chunk<TILE_CHUNKS<Format>>(
        [&](int at) { sum += word_sum(to[lane() + at] = __ldg(from + lane() + at)); });
    return sum;
}

// Eight neighbouring lanes have the same quarter, so that shared memory can broadcast the inputs to them.
template <typename Format>
INLINE void multiply_tile(const Shared& shared, const uint4* weights, int rows, float2 (&sums)[ROWS]) {
    const u32 quarter = lane() / 8;
    const Format even = open_span<Format>(weights, lane() % 8 * 2, quarter),
                 odd = open_span<Format>(weights, lane() % 8 * 2 + 1, quarter);
#pragma unroll(ROWS == 1 ? 4 : 1)
    for (int piece = 0; piece < 4; piece++) {
        Piece upper, lower;
        even.decode(piece, upper);
        odd.decode(piece, lower);
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (row > 0 && row % 2 == 0 && row >= rows) break;
            UNROLL for (int i = 0; i < 8; i++) {
                float4 four = shared.inputs[row][piece * 16 + i / 4 * 8 + quarter * 2 + i / 2 % 2];
                float x = i % 2 ? four.z : four.x, y = i % 2 ? four.w : four.y;
                sums[row] = {fmaf(upper[i].y, y, fmaf(upper[i].x, x, sums[row].x)),
                             fmaf(lower[i].y, y, fmaf(lower[i].x, x, sums[row].y))};
            }
        }
    }
}

// Returns this lane's part of what the tiles summed to, less what they should have.
template <typename Format>
INLINE u32 multiply(const Product& product, const Segment& segment, Group group, int first_strip) {
    Shared& shared = shared_memory<Shared>();
    // A warp with no strip of its own repeats the last, to keep step with the others.
    const int own = warp(), strip = min(first_strip + own, segment.strips - 1);
    const int* experts = nullptr;
    float weight = 1;
#if ROUTED
    Choice choice = choose_in_set(product, group.first);
    if (own == 0) shared.experts[lane()] = choice.expert;
    __syncthreads();
    experts = shared.experts;
    if (STACKED) weight = __shfl_sync(ALL_LANES, choice.weight, strip / EXPERT_STRIPS);
#endif
    float2 sums[ROWS] = {};
    u32 balance = 0, among_all = group.expert * segment.strips + strip;
    ROLLED for (int tile = 0; tile < TILES; tile++) {
        if (lane() == 0 && tile % STORED_TILES == 0)
            balance -= segment.sums[stored_strip(experts, among_all, tile)];
        balance +=
            stage_tile<Format>(shared.tiles[own], stored_tile<Format>(segment, experts, among_all, tile));
        stage_inputs(product, shared, group, tile);
        __syncthreads();
        multiply_tile<Format>(shared, shared.tiles[own], group.end - group.first, sums);
        __syncthreads();
    }
    const Outputs<PROMPT> outputs{product, int(segment.first_output + strip * STRIP_ROWS + lane() % 8 * 2)};
    UNROLL for (int i = 0; i < ROWS; i++) {
        UNROLL for (int step = 8; step < 32; step *= 2) {
            sums[i].x += __shfl_xor_sync(ALL_LANES, sums[i].x, step);
            sums[i].y += __shfl_xor_sync(ALL_LANES, sums[i].y, step);
        }
        int row = group.first + i;
        if (lane() < 8 && row < group.end && first_strip + own < segment.strips)
            outputs.write(row, segment.scaled<Format>(sums[i]), outputs.prior(row), weight);
    }
    return balance;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    portable_product(const __grid_constant__ Product product) {
    await_inputs();
    each_job<WARPS>(product, [&](auto kind, const Segment& segment, Group group, int first_strip) {
        settle(product.ledger, multiply<typename decltype(kind)::Type>(product, segment, group, first_strip));
    });
}
