// Multiplies up to ROWS (8 or 16) generated rows by a matrix, at nearly the cost of one.
//
// The rows' part of a tile is larger than the tile, so a warp holds it in registers for a whole gang of the
// block's strips, while their sums wait in shared memory. Each warp fetches its own tiles, a few ahead.
//
// With experts, the matrix has each one that any row chose, in the order of their numbers. A row gets nothing
// from the gate and up of one that it did not choose, and gives zeros to its down.
#include "decode.cuh"

constexpr int GROUPS = ROWS / 8, NOT_CHOSEN = 255;
// The next inputs are fetched early where there are registers for them.
constexpr bool EARLY = WARPS * GROUPS <= 16;

struct Experts {
#if ROUTED
    u8 choices[ROWS * TAKEN][ROWS];  // for each expert that is read and each row
    int numbers[ROWS * TAKEN];
    float weights[ROWS][TAKEN];
    u32 wanted[EXPERTS / 32 + 1];

    INLINE int wanted_below(int expert) const {
        int count = __popc(wanted[expert / 32] & (1u << expert % 32) - 1);
        for (int word = 0; word < expert / 32; word++) count += __popc(wanted[word]);
        return count;
    }

    // For the whole block. Returns how many there are.
    INLINE int gather(const Product& product, int rows) {
        constexpr int OWN = (ROWS + WARPS - 1) / WARPS;
        for (int at = threadIdx.x; at < sizeof(choices); at += THREADS)
            choices[at / ROWS][at % ROWS] = NOT_CHOSEN;
        if (threadIdx.x <= EXPERTS / 32) wanted[threadIdx.x] = 0;
        __syncthreads();
        // The logits are from the kernel ahead for gate and up, and from one that has ended for down.
        if (STACKED) await_inputs();
        Choice own[OWN];
        UNROLL for (int i = 0, row = warp(); i < OWN; i++, row += WARPS) {
            if (row >= rows) break;
            own[i] = choose_in_set(product, row);
            if (lane() < TAKEN) atomicOr(wanted + own[i].expert / 32, 1u << own[i].expert % 32);
        }
        __syncthreads();
        UNROLL for (int i = 0, row = warp(); i < OWN; i++, row += WARPS) {
            if (row >= rows || lane() >= TAKEN) break;
            int place = wanted_below(own[i].expert);
            numbers[place] = own[i].expert, choices[place][row] = lane(),
            weights[row][lane()] = own[i].weight;
        }
        __syncthreads();
        return wanted_below(EXPERTS) + (wanted[EXPERTS / 32] >> EXPERTS % 32);
    }
#else
    u8 choices[1][1];
    int numbers[1];
    float weights[1][1];
    INLINE int gather(const Product&, int) { return 1; }
#endif
};

struct Shared {
    uint4 rings[WARPS][RING_BYTES / 16 / WARPS];
    float4 sums[WARPS][GANG][GROUPS][32];
    u32 balances[WARPS];
    u32 book[BOOK_ROOM];
    Experts experts;
};

// Copies a warp's tiles to its ring, in the order in which it will multiply them.
template <typename Format>
struct Fetcher {
    static constexpr int CHUNKS = TILE_CHUNKS<Format>, ROOM = RING_BYTES / 16 / WARPS / CHUNKS;
    static constexpr int SLOTS = ROOM < 8 ? ROOM : 8;
    Shared& shared;
    const Share<Format>& share;
    const int own, tiles;
    int gang = 0, tile = own, index = 0, slot = 0;

    INLINE void start_one() {
        if (tile < tiles && index < share.count) {
            const uint4* from =
                stored_tile<Format>(share.segment, shared.experts.numbers, share.strip(index), tile) + lane();
            uint4* to = shared.rings[own] + slot * CHUNKS + lane();
            each_own_chunk<CHUNKS>([&](int at) { copy_async(to + at, from + at); });
            if (++index == min(gang + GANG, share.count)) {
                tile += WARPS;
                if (tile >= tiles) gang += GANG, tile = own;
                index = gang;
            }
        }
        commit_copies();
        if (++slot == SLOTS) slot = 0;
    }

    // It stays whole until the next call.
    INLINE const uint4* next() {
        __syncwarp();
        start_one();
        await_copies<SLOTS - 1>();
        __syncwarp();
        return shared.rings[own] + slot * CHUNKS;
    }
};

// A lane's part of one tile of the rows. Rows beyond the last repeat it.
struct Inputs {
    uint4 values[GROUPS][8];

    INLINE void load(const Product& product, const Experts& experts, int rows, u32 tile) {
        UNROLL for (int group = 0; group < GROUPS; group++) {
            int row = min(int(group * 8 + lane() / 4), rows - 1);
            int choice = SIDE_BY_SIDE ? experts.choices[tile / STORED_TILES][row] : 0;
            u32 at = SIDE_BY_SIDE ? choice * STORED_TILES + tile % STORED_TILES : tile;
            const uint4* from =
                reinterpret_cast<const uint4*>(product.input.at<false>(row, at * TILE_COLUMNS));
            UNROLL for (int eighth = 0; eighth < 8; eighth++) {
                values[group][eighth] = choice == NOT_CHOSEN ? uint4{} : (from + lane() % 4)[4 * eighth];
            }
        }
    }
};

// A warp ends one group of rows of one strip at a time. Each lane has two of the rows.
template <typename Format>
INLINE void end_strip(const Product& product, const Shared& shared, const Segment& segment, int strip,
                      int member, int group, int rows) {
    float4 total = {};
    UNROLL for (int part = 0; part < WARPS && part < TILES; part++) {
        float4 more = shared.sums[part][member][group][lane()];
        total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
    }
    const int first_row = group * 8 + lane() % 4 * 2;
    auto each_row = [&](auto visit) {
        UNROLL for (int i = 0, row = first_row; i < 2; i++, row++) {
            int choice = STACKED ? shared.experts.choices[strip / EXPERT_STRIPS][row] : 0;
            if (row >= rows || choice == NOT_CHOSEN) continue;
            int own = STACKED ? choice * EXPERT_STRIPS + strip % EXPERT_STRIPS : strip;
            visit(i, Outputs<false>{product, int(segment.first_output + own * STRIP_ROWS + lane() / 4 * 2)},
                  STACKED ? shared.experts.weights[row][choice] : 1);
        }
    };
    float2 priors[2], sums[2] = {{total.x, total.z}, {total.y, total.w}};
    each_row([&](int i, Outputs<false> outputs, float) { priors[i] = outputs.prior(first_row + i); });
    each_row([&](int i, Outputs<false> outputs, float weight) {
        outputs.write(first_row + i, segment.scaled<Format>(sums[i]), priors[i], weight);
    });
}

// Returns this lane's part of what the tiles summed to, less what they should have.
template <typename Format>
INLINE u32 multiply(const Product& product, Shared& shared, const Share<Format>& share, int rows, int tiles) {
    const int own = warp();
    Fetcher<Format> fetcher{shared, share, own, tiles};
    ROLLED for (int slot = 1; slot < Fetcher<Format>::SLOTS; slot++) fetcher.start_one();
    stage_book<Format>(shared.book);
    u32 balance = -share.template expected<THREADS>(shared.experts.numbers, tiles);
    await_inputs();
    Inputs inputs, early;
    if (EARLY && own < tiles) early.load(product, shared.experts, rows, own);
    ROLLED for (int gang = 0; gang < share.count; gang += GANG) {
        const int members = min(GANG, share.count - gang);
        __syncthreads();
        ROLLED for (int tile = own; tile < tiles; tile += WARPS) {
            if (EARLY) inputs = early;
            if (!EARLY) inputs.load(product, shared.experts, rows, tile);
            if (EARLY && tiles > WARPS)
                early.load(product, shared.experts, rows, tile + WARPS < tiles ? tile + WARPS : own);
            ROLLED for (int member = 0; member < members; member++) {
                float sums[GROUPS][4] = {};
                auto kept = [&](int group) -> float4& { return shared.sums[own][member][group][lane()]; };
                UNROLL for (int group = 0; group < GROUPS; group++) {
                    if (tile >= WARPS) *reinterpret_cast<float4*>(sums[group]) = kept(group);
                }
                balance += multiply_tile<Format>(
                    fetcher.next(), shared.book, sums,
                    [&](int group, int eighth) { return inputs.values[group][eighth]; });
                UNROLL for (int group = 0; group < GROUPS; group++) kept(group) =
                    *reinterpret_cast<float4*>(sums[group]);
            }
        }
        __syncthreads();
        ROLLED for (int member = own / GROUPS; member < members; member += WARPS / GROUPS) {
            end_strip<Format>(product, shared, share.segment, share.strip(gang + member), member,
                              own % GROUPS, rows);
        }
    }
    return balance;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gang_product(const __grid_constant__ Product product) {
    Shared& shared = shared_memory<Shared>();
    const int rows = *product.rows;
    if (rows == 0) return await_inputs();
    const int experts = shared.experts.gather(product, rows);
    u32 balance;
    with_segment(product, blockIdx.x, [&](auto kind, const Segment& segment) {
        Share<typename decltype(kind)::Type> share(segment, blockIdx.x - segment.first_share, segment.shares,
                                                   STACKED ? experts * EXPERT_STRIPS : segment.strips);
        balance = multiply(product, shared, share, rows, SIDE_BY_SIDE ? experts * STORED_TILES : TILES);
    });
    if (!CHECKED) return;
    // Each warp's balance is arbitrary, so they are added up first to spare the ledger the atomics.
    shared.balances[threadIdx.x / 32] = sum_of_lanes(balance);
    __syncthreads();
    if (warp() == 0) settle(product.ledger, lane() < WARPS ? shared.balances[lane()] : 0);
}
