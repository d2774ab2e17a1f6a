// NEON with the dot product of bytes, as on Graviton2 and Apple's M1: thirty-two registers of four lanes.
#pragma once
#include <arm_neon.h>

#include <cstring>

#define HAS_DOT_SHORTS 0

constexpr int LANES = 4;
constexpr int VECTORS = 4;         // Across a tile. With six rows, its sums take twenty-four registers.
constexpr int LOWEST_BYTE = -128;  // `dot_bytes` takes both sides as signed.

using Floats = float __attribute__((vector_size(16)));
using Ints = int __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Ints rounded(Floats x) { return vcvtnq_s32_f32(x); }

inline void add_product(Floats& sums, Floats a, Floats b) { sums = multiply_add(a, b, sums); }

// Both give NaN if either is NaN.
inline Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }

inline Floats load_first(const float* from, Index count) {
    Floats x{};
    std::memcpy(&x, from, count * sizeof *from);
    return x;
}
inline void store_first(float* to, Floats x, Index count) { std::memcpy(to, &x, count * sizeof *to); }

// Each lane's low 16 or 8 bits, side by side.
inline void store_shorts(void* to, Ints x) {
    const int16x4_t shorts = vmovn_s32(x);
    std::memcpy(to, &shorts, sizeof shorts);
}
inline void store_bytes(void* to, Ints x) {
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    std::memcpy(to, &bytes, LANES);
}

inline Ints load_shorts(const void* from) {
    uint16x4_t shorts;
    std::memcpy(&shorts, from, sizeof shorts);
    return (Ints)vmovl_u16(shorts);
}

// Four columns of LANES rows, each as a vector.
inline INLINED void load_columns(const float* from, Index stride, Floats (&columns)[4]) {
    Floats rows[4];
    UNROLLED for (int i = 0; i < 4; i++) std::memcpy(&rows[i], from + i * stride, sizeof rows[i]);
    Floats low[] = {vzip1q_f32(rows[0], rows[2]), vzip1q_f32(rows[1], rows[3])};
    Floats high[] = {vzip2q_f32(rows[0], rows[2]), vzip2q_f32(rows[1], rows[3])};
    columns[0] = vzip1q_f32(low[0], low[1]), columns[1] = vzip2q_f32(low[0], low[1]);
    columns[2] = vzip1q_f32(high[0], high[1]), columns[3] = vzip2q_f32(high[0], high[1]);
}

inline Ints dot_bytes(Ints sums, Ints a, Ints b) { return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b); }
