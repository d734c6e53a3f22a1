// The instructions that the kernels use, by name. NVRTC brings no headers, so two f16 values travel as a u32.
#pragma once

typedef unsigned char u8;
typedef unsigned short f16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)

#if __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

constexpr u32 ALL_LANES = 0xffffffff;

INLINE u32 lane() { return threadIdx.x % 32; }
// Through a shuffle, so that the compiler knows it to be the same across the warp.
INLINE int warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// With dependent launch a kernel starts before the last has ended. Until `await_inputs` it may read only
// what no kernel of this step writes, and may write nothing. At least one block of each kernel must wait.
//
// The next kernel is let in only then, when each processor has room for one of its blocks (see `Seat`).
INLINE void await_inputs() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For a kernel so small that the next may as well be let in at once.
INLINE void admit_next_kernel() {
#if DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For the block's first TEAM warps.
template <int TEAM>
INLINE void team_barrier() {
    asm volatile("bar.sync 1, %0;" ::"n"(TEAM * 32) : "memory");
}

INLINE u32 pack(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ < 800
    asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#else
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

INLINE float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}

INLINE float2 unpack(u32 pair) { return {widen(pair & 0xffff), widen(pair >> 16)}; }

INLINE u32 pair_subtract(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE u32 pair_multiply(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// As `__byte_perm`, for a selector whose nibbles are known to be under 8.
INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// The dot product of four bytes, or two halves, with bytes. It runs on another pipe than shifts and masks do.
INLINE u32 dot_bytes(u32 values, u32 factors) {
    asm("dp4a.u32.u32 %0, %0, %1, 0;" : "+r"(values) : "r"(factors));
    return values;
}

INLINE u32 dot_halves(u32 values, u32 factors) {
    asm("dp2a.lo.u32.u32 %0, %0, %1, 0;" : "+r"(values) : "r"(factors));
    return values;
}

// An instruction takes one constant, and the compiler would make a second anew for each. Blocks are flat.
INLINE u32 in_register(u32 constant) { return constant + threadIdx.z; }

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }

// Floats as integers of the same order.
INLINE u32 order_of(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

INLINE float value_at(u32 order) { return __uint_as_float(order >> 31 ? order & 0x7fffffff : ~order); }

INLINE u32 word(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

template <typename Change>
INLINE uint4 each_word(Change change) {
    return {change(0), change(1), change(2), change(3)};
}

INLINE u32 word_sum(uint4 words) { return words.x + words.y + words.z + words.w; }

// Every lane gets the same bits.
template <typename T, typename Combine>
INLINE T across_lanes(T value, Combine combine, int lanes = 32) {
    UNROLL for (int step = lanes / 2; step > 0; step /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

struct Add {
    template <typename T>
    INLINE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <typename T>
    INLINE T operator()(T a, T b) const {
        return max(a, b);
    }
};

INLINE u32 largest_of_lanes(u32 value) {
#if __CUDA_ARCH__ < 800
    return across_lanes(value, Max());
#else
    return __reduce_max_sync(ALL_LANES, value);
#endif
}

INLINE u32 sum_of_lanes(u32 value) {
#if __CUDA_ARCH__ < 800
    return across_lanes(value, Add());
#else
    return __reduce_add_sync(ALL_LANES, value);
#endif
}

// Adds what a warp read, less what it should have read, to an entry that is zero after a clean step.
INLINE void settle(u32* ledger, u32 balance) {
    if (!CHECKED) return;
    balance = sum_of_lanes(balance);
    if (lane() == 0 && balance != 0) atomicAdd(ledger, balance);
}

// Stops the compiler from keeping a register pair for each constant that is added to a pointer in a loop.
template <typename T>
INLINE T* opaque(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes to shared memory, or of zeros unless `real`.
INLINE void copy_async(void* to, const void* from, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
}

// A lane copies and sums every 32nd of CHUNKS chunks. Calls `visit` with their distances from its first.
template <int CHUNKS, typename Visit>
INLINE void each_own_chunk(Visit visit) {
    UNROLL for (int at = 0; at < CHUNKS; at += 32) {
        if (at + 32 <= CHUNKS || lane() < CHUNKS - at) visit(at);
    }
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `PENDING` commits.
template <int PENDING>
INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices, whose rows are named by eight lanes each.
template <bool TRANSPOSED = false>
INLINE uint4 load_fragments(const void* row) {
    uint4 r;
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                     : "r"(shared_address(row))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                     : "r"(shared_address(row))
                     : "memory");
    }
    return r;
}

// c (16 x 8) += a (16 x 16) * b (16 x 8). Lane 4g + t holds rows g and g + 8 of c, at columns 2t and 2t + 1.
INLINE void mma(float* c, uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// A slab is rows of 64 f16 values. Its 16-byte chunks are permuted by row, as Hopper's 128-byte swizzle
// wants, which also keeps `load_fragments` free of bank conflicts. Gives the index of a chunk.
INLINE int slab_chunk(u32 row, u32 chunk) { return row * 8 + (chunk ^ (row & 7)); }

// The block's dynamic shared memory, on the boundary that slabs need.
template <typename Layout>
INLINE Layout& shared_memory() {
    static_assert(sizeof(Layout) <= SHARED_BYTES, "the launch grants too little shared memory");
    extern __shared__ __align__(1024) u8 shared_bytes[];
    return *reinterpret_cast<Layout*>(shared_bytes);
}
