// AVX2 with FMA, and AVX-VNNI if HAS_VNNI: sixteen registers of eight lanes.
#pragma once
#include <immintrin.h>

#define HAS_DOT_SHORTS 1

constexpr int LANES = 8;
constexpr int VECTORS = 2;      // Across a tile. With six rows, its sums take twelve registers.
constexpr int LOWEST_BYTE = 0;  // `dot_bytes` takes its first side as unsigned.

using Floats = float __attribute__((vector_size(32)));
using Ints = int __attribute__((vector_size(32)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats root_of(Floats x) { return _mm256_sqrt_ps(x); }
inline Ints rounded(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

inline void add_product(Floats& sums, Floats a, Floats b) { sums = multiply_add(a, b, sums); }

// Both give `b` if either is NaN.
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

inline __m256i first_lanes(Index count) { return (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(count)); }
inline Floats load_first(const float* from, Index count) { return _mm256_maskload_ps(from, first_lanes(count)); }
inline void store_first(float* to, Floats x, Index count) { _mm256_maskstore_ps(to, first_lanes(count), x); }

// Each lane's low 16 or 8 bits, side by side.
inline void store_shorts(void* to, Ints x) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(0x0d0c090805040100));
    _mm_storeu_si128((__m128i*)to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(low, 0x08)));
}
inline void store_bytes(void* to, Ints x) {
    const __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

inline Ints load_shorts(const void* from) { return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)); }

// Four columns of LANES rows, each as a vector.
inline INLINED void load_columns(const float* from, Index stride, Floats (&columns)[4]) {
    Floats rows[4];
    UNROLLED for (int i = 0; i < 4; i++) rows[i] = _mm256_loadu2_m128(from + (i + 4) * stride, from + i * stride);
    Floats low[] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])};
    Floats high[] = {_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    columns[0] = _mm256_shuffle_ps(low[0], low[1], 0x44), columns[1] = _mm256_shuffle_ps(low[0], low[1], 0xee);
    columns[2] = _mm256_shuffle_ps(high[0], high[1], 0x44), columns[3] = _mm256_shuffle_ps(high[0], high[1], 0xee);
}

#if HAS_VNNI
inline Ints dot_shorts(Ints sums, Ints a, Ints b) {
    return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}
inline Ints dot_bytes(Ints sums, Ints a, Ints b) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}
#else
// Without VNNI, these take two vectors of columns at once, and multiply before they add: an addition between the
// products would take a multiplier's turn. They are spelled out, since a tile has no register to spare for a compiler.
inline INLINED void dot_shorts_twice(Ints* sums, Ints row, Ints first, Ints second) {
    Ints product;
    asm volatile(
        "vpmaddwd %[first], %[row], %[product]\n"
        "vpmaddwd %[second], %[row], %[row]\n"
        "vpaddd %[product], %[sums0], %[sums0]\n"
        "vpaddd %[row], %[sums1], %[sums1]"
        : [sums0] "+x"(sums[0]), [sums1] "+x"(sums[1]), [row] "+x"(row), [product] "=&x"(product)
        : [first] "x"(first), [second] "x"(second));
}

// For two words of bytes, whose products share 16 bits before they are widened. `upper` has the first word's columns.
// The last of the second word's stays in memory, for want of a register.
inline INLINED void dot_bytes_twice(Ints* sums, const Ints* row, const Ints* upper, Ints lower0, const Ints& lower1) {
    Ints ones = Ints{} + 0x10001;
    asm("" : "+x"(ones));  // Clang would spread a constant over its register again for each use.
    Ints a = row[0], b = row[1], c, d;
    asm volatile(
        "vpmaddubsw %[first0], %[a], %[c]\n"
        "vpmaddubsw %[first1], %[b], %[d]\n"
        "vpmaddubsw %[second0], %[a], %[a]\n"
        "vpmaddubsw %[second1], %[b], %[b]\n"
        "vpaddw %[c], %[d], %[c]\n"
        "vpaddw %[a], %[b], %[a]\n"
        "vpmaddwd %[ones], %[c], %[c]\n"
        "vpmaddwd %[ones], %[a], %[a]\n"
        "vpaddd %[c], %[sums0], %[sums0]\n"
        "vpaddd %[a], %[sums1], %[sums1]"
        : [sums0] "+x"(sums[0]), [sums1] "+x"(sums[1]), [a] "+&x"(a), [b] "+&x"(b), [c] "=&x"(c), [d] "=&x"(d)
        :
        [first0] "x"(upper[0]), [first1] "x"(lower0), [second0] "x"(upper[1]), [second1] "m"(lower1), [ones] "x"(ones));
}
#endif
