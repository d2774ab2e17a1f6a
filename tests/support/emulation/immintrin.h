// Plain loops in place of the instructions past AVX2, so that any machine can test the kernels that use them.
#pragma once
#pragma GCC system_header
#include_next <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emulated {

template <class Part, class Vector>
Part part(const Vector& vector, int index) {
    Part value;
    std::memcpy(&value, reinterpret_cast<const char*>(&vector) + index * sizeof value, sizeof value);
    return value;
}

// A vector whose parts are make(0), make(1) and so on.
template <class Vector, class Part, class Make>
__attribute__((noinline)) Vector each(Make make) {
    Part parts[sizeof(Vector) / sizeof(Part)];
    for (unsigned i = 0; i < sizeof(Vector) / sizeof(Part); i++) parts[i] = Part(make(i));
    return part<Vector>(parts, 0);
}

template <class A, class B, int COUNT, class Vector>
int64_t dot(const Vector& a, const Vector& b, int lane) {
    int64_t sum = 0;
    for (int i = lane * COUNT; i < (lane + 1) * COUNT; i++) sum += int64_t(part<A>(a, i)) * part<B>(b, i);
    return sum;
}

template <class A, class B, class Vector>
Vector add_dot(Vector sums, Vector a, Vector b) {
    return each<Vector, int32_t>([&](int i) { return part<int32_t>(sums, i) + dot<A, B, 4 / sizeof(A)>(a, b, i); });
}

template <class Make>
__m512 floats(Make make) {
    return each<__m512, float>(make);
}

inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
    return floats([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
inline __m512 max(__m512 a, __m512 b) {
    return floats([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
inline __m512 min(__m512 a, __m512 b) {
    return floats([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}
inline __m512i round(__m512 a) {
    return each<__m512i, int32_t>([&](int i) { return _mm_cvtss_si32(_mm_set_ss(a[i])); });
}
inline __m512 load(__mmask16 mask, const float* from) {
    return floats([&](int i) { return mask >> i & 1 ? from[i] : 0; });
}
inline void store(float* to, __mmask16 mask, __m512 a) {
    for (int i = 0; i < 16; i++) {
        if (mask >> i & 1) to[i] = a[i];
    }
}
inline __m512 broadcast(__m128 a) {
    return floats([&](int i) { return a[i % 4]; });
}
inline __m512 insert(__m512 a, __m128 b, int quarter) {
    return floats([&](int i) { return i / 4 == quarter ? b[i % 4] : a[i]; });
}
// With UBSan, GCC 12 reads the wrong lane for (c ? a : b)[i].
inline __m512 unpack(__m512 a, __m512 b, int first) {
    return floats([&](int i) { return part<float>(i % 2 ? b : a, i / 4 * 4 + first + i % 4 / 2); });
}
inline __m512 shuffle(__m512 a, __m512 b, int order) {
    return floats([&](int i) { return part<float>(i % 4 < 2 ? a : b, i / 4 * 4 + (order >> 2 * (i % 4) & 3)); });
}
template <class Vector, class Part>
Vector narrow(__m512i a) {
    return each<Vector, Part>([&](int i) { return part<int32_t>(a, i); });
}
inline __m512i maddubs(__m512i a, __m512i b) {
    return each<__m512i, int16_t>([&](int i) {
        int64_t sum = dot<uint8_t, int8_t, 2>(a, b, i);
        return sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
    });
}
inline __m512i add_shorts(__m512i a, __m512i b) {
    return each<__m512i, int16_t>([&](int i) { return part<int16_t>(a, i) + part<int16_t>(b, i); });
}
inline __m512 dot_bf16(__m512 sums, __m512bh a, __m512bh b) {
    auto wide = [](const __m512bh& x, int i) { return part<float>(uint32_t(part<uint16_t>(x, i)) << 16, 0); };
    return floats(
        [&](int i) { return sums[i] + wide(a, 2 * i + 1) * wide(b, 2 * i + 1) + wide(a, 2 * i) * wide(b, 2 * i); });
}
inline __m512i widen(__m256i a) {
    return each<__m512i, uint32_t>([&](int i) { return part<uint16_t>(a, i); });
}
inline uint16_t bf16(float x) {
    const uint32_t bits = part<uint32_t>(x, 0);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}
inline __m256i to_bf16(__m512 a) {
    return each<__m256i, uint16_t>([&](int i) { return bf16(a[i]); });
}
inline __m512i both_to_bf16(__m512 high, __m512 low) {
    return each<__m512i, uint16_t>([&](int i) { return bf16(part<float>(i < 16 ? low : high, i % 16)); });
}
inline __m512i permute_shorts(__m512i order, __m512i a) {
    return each<__m512i, uint16_t>([&](int i) { return part<uint16_t>(a, part<uint16_t>(order, i) % 32); });
}
inline __m512 root(__m512 a) {
    return floats([&](int i) { return __builtin_sqrtf(a[i]); });
}

// AMX. As on the processor, a thread must shape its own registers before it uses them. Only full ones are emulated.
inline thread_local bool is_shaped;
inline thread_local __m512i registers[8][16];

inline __m512i* tile(int number) {
    if (!is_shaped) __builtin_trap();
    return registers[number];
}
inline void shape_tiles(const void* shapes) {
    uint8_t full[64] = {1};
    for (int i = 0; i < 8; i++) full[16 + 2 * i] = 64, full[48 + i] = 16;
    is_shaped = !std::memcmp(shapes, full, sizeof full);
}
inline void load_tile(int number, const void* from, int64_t stride) {
    for (int r = 0; r < 16; r++) std::memcpy(tile(number) + r, static_cast<const char*>(from) + r * stride, 64);
}
inline void store_tile(int number, void* to, int64_t stride) {
    for (int r = 0; r < 16; r++) std::memcpy(static_cast<char*>(to) + r * stride, tile(number) + r, 64);
}
template <bool IS_BF16>
void multiply_tiles(int sums, int left, int right) {
    for (int r = 0; r < 16; r++) {
        for (int k = 0; k < 16; k++) {
            const __m512i word = each<__m512i, int32_t>([&](int) { return part<int32_t>(tile(left)[r], k); });
            __m512i &row = tile(sums)[r], columns = tile(right)[k];
            row = IS_BF16 ? (__m512i)dot_bf16((__m512)row, (__m512bh)word, (__m512bh)columns)
                          : add_dot<uint8_t, int8_t>(row, word, columns);
        }
    }
}

}  // namespace emulated

#undef _mm512_insertf32x4
#undef _mm512_shuffle_ps
#undef _tile_dpbf16ps
#undef _tile_dpbusd
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#define _mm256_dpbusd_avx_epi32 emulated::add_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated::add_dot<int16_t, int16_t>
#define _mm512_add_epi16 emulated::add_shorts
#define _mm512_broadcast_f32x4 emulated::broadcast
#define _mm512_cvtepi32_epi16 emulated::narrow<__m256i, int16_t>
#define _mm512_cvtepi32_epi8 emulated::narrow<__m128i, int8_t>
#define _mm512_cvtepu16_epi32 emulated::widen
#define _mm512_cvtne2ps_pbh emulated::both_to_bf16
#define _mm512_cvtneps_pbh emulated::to_bf16
#define _mm512_cvtps_epi32 emulated::round
#define _mm512_dpbf16_ps emulated::dot_bf16
#define _mm512_dpbusd_epi32 emulated::add_dot<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 emulated::add_dot<int16_t, int16_t>
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_insertf32x4 emulated::insert
#define _mm512_madd_epi16(a, b) emulated::add_dot<int16_t, int16_t>(__m512i{}, a, b)
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_mask_storeu_ps emulated::store
#define _mm512_maskz_loadu_ps emulated::load
#define _mm512_max_ps emulated::max
#define _mm512_min_ps emulated::min
#define _mm512_permutexvar_epi16 emulated::permute_shorts
#define _mm512_shuffle_ps emulated::shuffle
#define _mm512_sqrt_ps emulated::root
#define _mm512_unpackhi_ps(a, b) emulated::unpack(a, b, 2)
#define _mm512_unpacklo_ps(a, b) emulated::unpack(a, b, 0)
#define _tile_dpbf16ps emulated::multiply_tiles<true>
#define _tile_dpbusd emulated::multiply_tiles<false>
#define _tile_loadconfig emulated::shape_tiles
#define _tile_loadd emulated::load_tile
#define _tile_release() (emulated::is_shaped = false)
#define _tile_stored emulated::store_tile
#define _tile_zero(number) std::memset(emulated::tile(number), 0, 1024)
