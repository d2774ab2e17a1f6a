// Every product: a few rows times a panel of columns, summed in registers.
//
// A panel is [depth][PANEL] words, so that a tile reads it from front to back.
#pragma once
#include <type_traits>

#include "formats.h"

template <class T>
struct Strided {
    T* data;
    long stride;

    T* operator[](long row) const { return data + row * stride; }
    Strided from(long row, long column = 0) const { return {data + row * stride + column, stride}; }
    operator Strided<const T>() const { return {data, stride}; }
};
using Matrix = Strided<float>;
using ConstMatrix = Strided<const float>;

// An odd number of cache lines, so that the rows of a tile fall into different sets of the cache.
constexpr long padded_stride(long words) { return (parts_of(words, 16) | 1) * 16; }

// Memory to bring into L2 while tiles run. For one short sentence, this overlaps reading the weights with arithmetic.
struct Ahead {
    uintptr_t next = 0;  // Not a pointer, since it may pass the end.
    long pace = 0;       // Bytes for every four words of depth.
};

template <class Format, int ROWS>
inline INLINED void add_step(typename Format::Sums (&sums)[ROWS][VECTORS], ConstMatrix rows, const float* panel,
                             long k) {
    Ints columns[VECTORS][Format::STEP], row[Format::STEP];
    UNROLLED for (int s = 0; s < Format::STEP; s++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) columns[v][s] = (Ints)load(panel + (k + s) * PANEL + v * LANES);
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int s = 0; s < Format::STEP; s++) {
            int word;
            std::memcpy(&word, rows[r] + k + s, sizeof word);
            row[s] = Ints{} + word;
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = Format::add(sums[r][v], row, columns[v]);
    }
}

// Writes [ROWS][PANEL] sums, or adds to them.
template <class Format, int ROWS>
__attribute__((noinline)) void tile(ConstMatrix rows, const float* panel, long depth, Matrix out, bool adding,
                                    Ahead ahead) {
    typename Format::Sums sums[ROWS][VECTORS] = {};
    long k = 0;
    for (; k + 4 <= depth; k += 4, ahead.next += ahead.pace) {
        UNROLLED for (int line = 0; line < PANEL / 16; line++) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead.next + 64 * line), 0, 2);
        }
        UNROLLED for (int i = 0; i < 4; i += Format::STEP) add_step<Format>(sums, rows, panel, k + i);
    }
    for (; k < depth; k += Format::STEP) add_step<Format>(sums, rows, panel, k);
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats sum = __builtin_convertvector(sums[r][v], Floats);
            store(out[r] + v * LANES, adding ? sum + load(out[r] + v * LANES) : sum);
        }
    }
}

// The product of up to Format::ROWS rows. Each count has its own tile, so that no row is computed in vain.
template <class Format, int ROWS = Format::ROWS>
inline void multiply_few(ConstMatrix rows, long count, const float* panel, long depth, Matrix out, Ahead& ahead,
                         bool adding = false) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_few<Format, ROWS - 1>(rows, count, panel, depth, out, ahead, adding);
    }
    // One long sum of floats would round more than a BLAS does.
    const long stretch = std::is_same_v<typename Format::Sums, Floats> ? 768 : depth;
    for (long k = 0; k < depth; k += stretch) {
        long words = std::min(stretch, depth - k);
        tile<Format, ROWS>(rows.from(0, k), panel + k * PANEL, words, out, adding || k, ahead);
        ahead.next += ahead.pace * (words / 4);
    }
}

// [count][PANEL] sums.
template <class Format>
inline void multiply(ConstMatrix rows, long count, const float* panel, long depth, Matrix out, bool adding = false) {
    Ahead nothing{reinterpret_cast<uintptr_t>(panel)};
    for (long r = 0; r < count; r += Format::ROWS) {
        multiply_few<Format>(rows.from(r), count - r, panel, depth, out.from(r), nothing, adding);
    }
}

// Makes a panel's columns of `count` rows of words. Columns from `count` on are zero.
inline void pack_rows(ConstMatrix rows, long count, long depth, float* panel) {
    for (long first = 0; first < PANEL; first += LANES) {
        long k = 0;
        for (Floats columns[4]; first + LANES <= count && k + 4 <= depth; k += 4) {
            load_columns(rows[first] + k, rows.stride, columns);
            UNROLLED for (int i = 0; i < 4; i++) store(panel + (k + i) * PANEL + first, columns[i]);
        }
        for (; k < depth; k++) {
            float* to = panel + k * PANEL;
            store(to + first, Floats{});
            for (long r = first; r < std::min(count, first + LANES); r++) std::memcpy(to + r, rows[r] + k, sizeof *to);
        }
    }
}

// Makes a panel of the first `count` columns of floats, which may be the panel itself. Gives each column's step.
template <class Format>
inline void pack_columns(ConstMatrix from, long count, long depth, float* panel, float* steps = nullptr) {
    for (long first = 0; first < PANEL; first += LANES) {
        long lanes = std::clamp<long>(count - first, 0, LANES);
        auto row = [&](long k) INLINED { return lanes && k < depth ? load(from[k] + first, lanes) : Floats{}; };
        if constexpr (IS_FP32<Format>) {
            for (long k = 0; k < depth; k++) store(panel + k * PANEL + first, row(k));
        } else {
            Floats squares{};
            for (long k = 0; k < depth; k++) squares += row(k) * row(k);
            Floats step = Format::step_for(squares), inverse = 1 / step;
            store(steps + first, step);
            for (long k = 0; k < depth; k += 2) {
                Bits even = (Bits)Format::levels(row(k) * inverse), odd = (Bits)Format::levels(row(k + 1) * inverse);
                store(panel + k / 2 * PANEL + first, (Floats)((even & 0xffff) | odd << 16));
            }
        }
    }
}
