// Two neighbouring weights, or two scales. They are f16 in one register, as tensor cores take them, but f32
// in the portable tier, some of whose cards do f16 arithmetic at a 64th of the rate.
//
// An integer becomes a float by being put under an exponent at which its lowest bit is worth one.
// That is a bitwise operation, and a subtraction then takes away the exponent's own value and any zero point.
#pragma once
#include "ptx.cuh"

#if PORTABLE

struct Pair {
    float x, y;

    INLINE Pair operator*(Pair other) const { return {x * other.x, y * other.y}; }
    INLINE Pair low() const { return {x, x}; }
    INLINE Pair high() const { return {y, y}; }
    INLINE float2 wide() const { return {x, y}; }
};

INLINE Pair pair_of(float x, float y) { return {x, y}; }
INLINE Pair halves(u32 bits) { return {unpack(bits).x, unpack(bits).y}; }
INLINE Pair multiply_add(Pair a, Pair b, Pair c) { return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)}; }

INLINE Pair byte_pair(u32 bytes, int first, int second, u32 zero, int shift = 0) {
    u32 base = 0x4b000000 - (shift << 23);
    auto value = [&](int byte) {
        return __uint_as_float(__byte_perm(bytes, base, 0x7540 + byte)) -
               __uint_as_float(base + (zero << shift));
    };
    return {value(first), value(second)};
}

INLINE Pair even_bytes(u32 bytes, u32 zero) { return byte_pair(bytes, 0, 2, zero); }

#else

struct Pair {
    u32 bits;

    INLINE Pair operator*(Pair other) const { return {pair_multiply(bits, other.bits)}; }
    INLINE Pair operator-(Pair other) const { return {pair_subtract(bits, other.bits)}; }
    INLINE Pair low() const {
        Pair both;
        asm("{.reg .f16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {x, x};}" : "=r"(both.bits) : "r"(bits));
        return both;
    }
    INLINE Pair high() const {
        Pair both;
        asm("{.reg .f16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {y, y};}" : "=r"(both.bits) : "r"(bits));
        return both;
    }
    INLINE float2 wide() const { return unpack(bits); }
};

INLINE Pair pair_of(float x, float y) { return {pack(x, y)}; }
INLINE Pair halves(u32 bits) { return {bits}; }

INLINE Pair multiply_add(Pair a, Pair b, Pair c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a.bits) : "r"(b.bits), "r"(c.bits));
    return a;
}

// The numbers that start at bit `shift` of two of the bytes, less `zero`.
INLINE Pair byte_pair(u32 bytes, int first, int second, u32 zero, int shift = 0) {
    u32 base = 0x64006400 - shift * 0x04000400;
    return Pair{__byte_perm(bytes, in_register(base), 0x5050 + first + second * 256)} -
           Pair{base + zero * (0x10001 << shift)};
}

// The same for the first and third, where the others are zero.
INLINE Pair even_bytes(u32 bytes, u32 zero) {
    return Pair{bytes | 0x64006400} - Pair{0x64006400 + zero * 0x10001};
}

#endif
