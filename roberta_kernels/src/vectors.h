// Arithmetic on vectors, written once for every instruction set.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "system.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED __attribute__((always_inline))

#include ISA_HEADER

using Bits = unsigned __attribute__((vector_size(sizeof(Floats))));

constexpr int PANEL = VECTORS * LANES;  // The columns of a tile.
constexpr float LOG2_E = 1.44269504f;

constexpr Index parts_of(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index round_up(Index count, Index size) { return parts_of(count, size) * size; }

template <class T>
struct Strided {
    T* data;
    Index stride;

    T* operator[](Index row) const { return data + row * stride; }
    Strided from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
    operator Strided<const T>() const { return {data, stride}; }
};
using Matrix = Strided<float>;
using ConstMatrix = Strided<const float>;

inline Floats splat(float x) { return x - Floats{}; }
inline Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats absolute(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

inline Ints lane_numbers() {
    Ints numbers{};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Lanes from `count` on are read as zeros, and are not written.
inline INLINED Floats load(const float* from, Index count = LANES) {
    if (count < LANES) return load_first(from, count);
    Floats x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

inline INLINED void store(float* to, Floats x, Index count = LANES) {
    if (count < LANES) return store_first(to, x, count);
    std::memcpy(to, &x, sizeof x);
}

struct Bfloat {
    uint16_t bits;
};

#if !HAS_BF16
inline void store_bf16(void* to, Floats x) {
    Bits nearest_even = ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16;
    store_shorts(to, x == x ? (Ints)nearest_even : Ints{} + 0x7fc0);
}
#endif

inline INLINED Floats load(const Bfloat* from, Index count = LANES) {
    if (count >= LANES) return (Floats)((Bits)load_shorts(from) << 16);
    Bfloat whole[LANES] = {};
    std::memcpy(whole, from, count * sizeof *from);
    return (Floats)((Bits)load_shorts(whole) << 16);
}

inline INLINED void store(Bfloat* to, Floats x, Index count = LANES) {
    if (count >= LANES) return store_bf16(to, x);
    Bfloat whole[LANES];
    store_bf16(whole, x);
    std::memcpy(to, whole, count * sizeof *to);
}

inline INLINED Floats keep_first(Floats x, Index count, float filler = 0) {
    return count < LANES ? (lane_numbers() < int(count) ? x : splat(filler)) : x;
}

// Calls work(start, count) for each vector of a row. `count` is a constant in all but the last call.
template <class Work>
inline INLINED void for_vectors(Index width, Work work) {
    Index start = 0;
    for (; start + LANES <= width; start += LANES) work(start, LANES);
    if (start < width) work(start, width - start);
}

template <class From, class To>
inline void convert(const From* from, Index width, To* to) {
    for_vectors(width, [&](Index i, Index n) INLINED { store(to + i, load(from + i, n), n); });
}

template <class Join>
inline float across_lanes(Floats x, Join join) {
    UNROLLED for (int gap = LANES / 2; gap; gap /= 2) {
#if __clang__
        Floats others;
        UNROLLED for (int lane = 0; lane < LANES; lane++) others[lane] = x[lane ^ gap];
#else
        const Floats others = __builtin_shuffle(x, lane_numbers() ^ gap);
#endif
        x = join(x, others);
    }
    return x[0];
}

inline float sum_of(Floats x) {
    return across_lanes(x, [](Floats a, Floats b) { return a + b; });
}

inline float dot(const float* a, const float* b, Index width) {
    Floats sums{};
    for_vectors(width, [&](Index i, Index n) INLINED { sums += load(a + i, n) * load(b + i, n); });
    return sum_of(sums);
}

template <int N>
inline INLINED Floats polynomial(Floats x, const float (&coefficients)[N]) {
    Floats sum = splat(coefficients[N - 1]);
    UNROLLED for (int i = N - 2; i >= 0; i--) sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

// For x up to 127. The minimax fit on [-1/2, 1/2] is off by a share of 1e-7.
inline INLINED Floats power_of_two(Floats x) {
    x = larger(splat(-60), x);                  // Smaller results would only lead to denormals, which are slow.
    constexpr float rounder = (3 << 22) + 127;  // Adding it leaves x's whole part, as an exponent, in the low bits.
    Floats whole = x + rounder;
    Floats rest =
        polynomial(x - (whole - rounder), {1.f, .693146978f, .24022242f, .0555073376f, .00967151657f, .00132647369f});
    return rest * (Floats)((Bits)whole << 23);
}

constexpr float FURTHEST_TAIL = 6.5f;

// The normal distribution's mass beyond t, for t in [0, FURTHEST_TAIL]. A minimax fit, off by 7e-8 / max(t, 1).
inline INLINED Floats normal_tail(Floats t) {
    return power_of_two(polynomial(t, {-1.f, -1.15111166f, -.45913626f, -.0527529387f, .00747755003f, -4.79467653e-4f,
                                       -3.61834166e-5f, 6.46728916e-6f}));
}

inline INLINED Floats gelu(Floats x) {
    Floats t = smaller(splat(FURTHEST_TAIL), absolute(x));
    return multiply_add(-t, normal_tail(t), larger(Floats{}, x));
}

// In a third of the operations, and off by 3e-4. That is far less than the rounding of int8.
inline INLINED Floats rough_gelu(Floats x) {
    Floats t = smaller(splat(4), absolute(x));
    Floats root = polynomial(t, {.839483f, -.1585644f, -.06861053f, .01980402f, -.00111266f});  // The tail's fourth.
    return multiply_add(-t * (root * root), root * root, larger(Floats{}, x));
}

inline INLINED Floats gelu_slope(Floats x) {
    Floats t = smaller(splat(FURTHEST_TAIL), absolute(x));
    Floats below_zero = normal_tail(t) - t * .39894228f * power_of_two(t * t * (-LOG2_E / 2));
    return x < 0 ? below_zero : 1 - below_zero;
}
