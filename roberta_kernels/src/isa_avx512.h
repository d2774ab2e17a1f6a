// AVX-512 F, BW, DQ and VL, with VNNI if HAS_VNNI and bf16 if HAS_BF16: thirty-two registers of sixteen lanes.
#pragma once
#include <immintrin.h>

#define HAS_DOT_SHORTS 1

constexpr int LANES = 16;
constexpr int VECTORS = 4;      // Across a tile. With six rows, its sums take twenty-four registers.
constexpr int LOWEST_BYTE = 0;  // `dot_bytes` takes its first side as unsigned.

using Floats = float __attribute__((vector_size(64)));
using Ints = int __attribute__((vector_size(64)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats root_of(Floats x) { return _mm512_sqrt_ps(x); }
inline Ints rounded(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

#ifdef __AVX512F__
// The value is computed here, and in a register. Left alone, the compiler reorders a tile's steps until it spills.
inline INLINED Ints pinned(Ints x) {
    asm volatile("" : "+v"(x));
    return x;
}

// Keeps the sums in their register, and the steps in their order. Winograd's tile has no time to spare for moves.
inline INLINED void add_product(Floats& sums, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}
#else  // Under emulation, no register holds them.
inline Ints pinned(Ints x) { return x; }
inline void add_product(Floats& sums, Floats a, Floats b) { sums = multiply_add(a, b, sums); }
#endif

// Both give `b` if either is NaN.
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }

inline __mmask16 first_lanes(Index count) { return __mmask16((1u << count) - 1); }
inline Floats load_first(const float* from, Index count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store_first(float* to, Floats x, Index count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }

// Each lane's low 16 or 8 bits, side by side.
inline void store_shorts(void* to, Ints x) { _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)x)); }
inline void store_bytes(void* to, Ints x) { _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((__m512i)x)); }

inline Ints load_shorts(const void* from) {
    return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
}

// Four columns of LANES rows, each as a vector.
inline INLINED void load_columns(const float* from, Index stride, Floats (&columns)[4]) {
    Floats rows[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = _mm512_broadcast_f32x4(_mm_loadu_ps(from + i * stride));
        rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(from + (i + 4) * stride), 1);
        rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(from + (i + 8) * stride), 2);
        rows[i] = _mm512_insertf32x4(rows[i], _mm_loadu_ps(from + (i + 12) * stride), 3);
    }
    Floats low[] = {_mm512_unpacklo_ps(rows[0], rows[1]), _mm512_unpacklo_ps(rows[2], rows[3])};
    Floats high[] = {_mm512_unpackhi_ps(rows[0], rows[1]), _mm512_unpackhi_ps(rows[2], rows[3])};
    columns[0] = _mm512_shuffle_ps(low[0], low[1], 0x44), columns[1] = _mm512_shuffle_ps(low[0], low[1], 0xee);
    columns[2] = _mm512_shuffle_ps(high[0], high[1], 0x44), columns[3] = _mm512_shuffle_ps(high[0], high[1], 0xee);
}

#if HAS_VNNI
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
    return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
inline Ints dot_bytes(Ints sums, Ints a, Ints b) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
}
#else
// These two are as for AVX2.
inline INLINED void dot_shorts_twice(Ints* sums, Ints row, Ints first, Ints second) {
    auto products = [&](Ints column) INLINED { return pinned((Ints)_mm512_madd_epi16((__m512i)row, (__m512i)column)); };
    const Ints one = products(first), other = products(second);
    sums[0] = pinned(sums[0] + one), sums[1] = pinned(sums[1] + other);
}

inline INLINED void dot_bytes_twice(Ints* sums, const Ints* row, const Ints* upper, Ints lower0, Ints lower1) {
    auto shorts = [&](Ints first, Ints second) INLINED {
        return (Ints)_mm512_add_epi16(_mm512_maddubs_epi16((__m512i)row[0], (__m512i)first),
                                      _mm512_maddubs_epi16((__m512i)row[1], (__m512i)second));
    };
    dot_shorts_twice(sums, Ints{} + 0x10001, shorts(upper[0], lower0), shorts(upper[1], lower1));
}
#endif

#if HAS_BF16
inline Floats dot_bf16(Floats sums, Ints a, Ints b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
inline void store_bf16(void* to, Floats x) { _mm256_storeu_si256((__m256i*)to, (__m256i)_mm512_cvtneps_pbh(x)); }

// Each lane of `even` beside that of `odd`.
inline Floats bf16_pairs(Floats even, Floats odd) {
    const Ints order = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
    return (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(odd, even));
}
#endif
