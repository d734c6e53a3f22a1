// Hopper's warpgroup matrix instructions.
#pragma once
#include "ring.cuh"

// Describes a slab to `wgmma`: groups of eight rows are 1,024 bytes apart, with the 128-byte swizzle.
INLINE u64 slab_descriptor(const void* start) {
    return (shared_address(start) >> 4 & 0x3fff) | 64ull << 16 | 64ull << 32 | 1ull << 62;
}

// Keeps the compiler from moving uses of these registers across the asynchronous instructions.
template <int N>
INLINE void pin(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
INLINE void pin(uint4 (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) {
        asm volatile(""
                     : "+r"(values[i].x), "+r"(values[i].y), "+r"(values[i].z), "+r"(values[i].w)::"memory");
    }
}

INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void finish_wgmma() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define C8(i)                                                                                   \
    "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), \
        "+f"(c[i + 6]), "+f"(c[i + 7])
#define C32(i) C8(i), C8(i + 8), C8(i + 16), C8(i + 24)
#define FIRST_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32 \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// c (64 x N) += a (64 x 16) * b (16 x N). Each warp holds 16 rows of a and c, laid out as for `mma`. The
// slab's rows are b's columns, or b's rows if TRANSPOSED.
template <int N, bool TRANSPOSED = false>
INLINE void wgmma(float* c, uint4 a, u64 b) {
    if constexpr (N == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32
                     "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                     : C32(0)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(TRANSPOSED)));
    } else {
        static_assert(N % 128 == 0 && !TRANSPOSED);
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_32 ", " SECOND_32
                     "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                     : C32(0), C32(32)
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
        if constexpr (N > 128) wgmma<N - 128>(c + 64, a, b + 128 * 8);
    }
}

// c (64 x 64) += a * b, with both in slabs.
INLINE void wgmma(float* c, u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;"
                 : C32(0)
                 : "l"(a), "l"(b));
}
