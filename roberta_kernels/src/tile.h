// Every product: a few rows times a panel of columns, summed in registers.
//
// A panel is [depth][PANEL] words, so that a tile reads it from front to back.
#pragma once
#include "formats.h"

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

// A matrix of torch's, in fp32 or in bf16.
struct View {
    void* data;
    Index stride;
    bool is_bf16;

    // Calls work(matrix) with the type that it has.
    template <class Work>
    void typed(Work work) const {
        if (is_bf16) return work(Strided<Bfloat>{static_cast<Bfloat*>(data), stride});
        work(Matrix{static_cast<float*>(data), stride});
    }

    View from(Index row, Index column = 0) const {
        return {static_cast<char*>(data) + (row * stride + column) * (is_bf16 ? 2 : 4), stride, is_bf16};
    }

    void read(Index rows, Index width, Matrix to) const {
        typed([&](auto matrix) {
            for (Index row = 0; row < rows; row++) convert(matrix[row], width, to[row]);
        });
    }

    void write(Index rows, Index width, ConstMatrix from) const {
        typed([&](auto matrix) {
            for (Index row = 0; row < rows; row++) convert(from[row], width, matrix[row]);
        });
    }
};

// An odd number of cache lines, so that the rows of a tile fall into different sets of the cache.
constexpr Index padded_stride(Index words) { return (parts_of(words, 16) | 1) * 16; }

// Memory to bring into L2 while tiles run. For one short sentence, this overlaps reading the weights with arithmetic.
struct Ahead {
    uintptr_t next = 0;  // Not a pointer, since it may pass the end.
    Index pace = 0;      // Bytes for every four words of depth.
};

template <class Format>
inline INLINED void add_row(typename Format::Sums* sums, const Ints* row, const Ints (*columns)[Format::STEP]) {
#if !HAS_VNNI
    if constexpr (IS_SCALED<Format>) {
        // Two products and then two sums, since additions between the products would take the multipliers' turns.
        UNROLLED for (int v = 0; v < VECTORS; v += 2) {
            const Ints first = Format::products(row, columns[v]), second = Format::products(row, columns[v + 1]);
            sums[v] = pinned(sums[v] + first), sums[v + 1] = pinned(sums[v + 1] + second);
        }
    } else
#endif
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[v] = Format::add(sums[v], row, columns[v]);
}

template <class Format, int ROWS>
inline INLINED void add_step(typename Format::Sums (&sums)[ROWS][VECTORS], ConstMatrix rows, const float* panel,
                             Index k) {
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
        add_row<Format>(sums[r], row, columns);
    }
}

// Writes [ROWS][PANEL] sums, or adds to them.
template <class Format, int ROWS>
__attribute__((noinline)) void tile(ConstMatrix rows, const float* panel, Index depth, Matrix out, bool adding,
                                    Ahead ahead) {
    typename Format::Sums sums[ROWS][VECTORS] = {};
    Index k = 0;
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
inline void multiply_few(ConstMatrix rows, Index count, const float* panel, Index depth, Matrix out, Ahead& ahead,
                         bool adding = false) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_few<Format, ROWS - 1>(rows, count, panel, depth, out, ahead, adding);
    }
    // One long sum of floats would round more than a BLAS does.
    const Index stretch = IS_SCALED<Format> ? depth : 768;
    for (Index k = 0; k < depth; k += stretch) {
        Index words = std::min(stretch, depth - k);
        tile<Format, ROWS>(rows.from(0, k), panel + k * PANEL, words, out, adding || k, ahead);
        ahead.next += ahead.pace * (words / 4);
    }
}

// [count][PANEL] sums.
template <class Format>
inline void multiply(ConstMatrix rows, Index count, const float* panel, Index depth, Matrix out, bool adding = false) {
    Ahead nothing{reinterpret_cast<uintptr_t>(panel)};
    for (Index r = 0; r < count; r += Format::ROWS) {
        multiply_few<Format>(rows.from(r), count - r, panel, depth, out.from(r), nothing, adding);
    }
}

// [count][depth] words become [depth][width], with zeros from column `count` on. `width` is whole vectors.
inline void transpose(ConstMatrix rows, Index count, Index depth, Matrix to, Index width) {
    for (Index first = 0; first < width; first += LANES) {
        Index k = 0;
        for (Floats columns[4]; first + LANES <= count && k + 4 <= depth; k += 4) {
            load_columns(rows[first] + k, rows.stride, columns);
            UNROLLED for (int i = 0; i < 4; i++) store(to[k + i] + first, columns[i]);
        }
        for (; k < depth; k++) {
            store(to[k] + first, Floats{});
            for (Index r = first; r < std::min(count, first + LANES); r++) std::memcpy(to[k] + r, rows[r] + k, 4);
        }
    }
}

// Makes a panel's columns of `count` rows of words.
inline void pack_rows(ConstMatrix rows, Index count, Index depth, float* panel) {
    transpose(rows, count, depth, {panel, PANEL}, PANEL);
}

// Makes a panel of the first `count` columns of `from`, which may be the panel itself. A format with scales also
// gives each column's step.
template <class Format, class Value>
inline void pack_columns(Strided<Value> from, Index count, Index depth, float* panel, float* steps = nullptr) {
    auto values = [&](Index k, Index first)
                      INLINED { return first < count && k < depth ? load(from[k] + first, count - first) : Floats{}; };
    Floats inverses[VECTORS];
    if constexpr (IS_SCALED<Format>) {
        for (Index first = 0; first < PANEL; first += LANES) {
            Floats squares{};
            for (Index k = 0; k < depth; k++) squares += values(k, first) * values(k, first);
            store(steps + first, Format::step_for(squares));
            inverses[first / LANES] = 1 / load(steps + first);
        }
    }
    for (Index k = 0; k < depth; k += Format::PER_WORD) {
        UNROLLED for (Index first = 0; first < PANEL; first += LANES) {
            Floats words = values(k, first);
            if constexpr (!IS_FP32<Format>) {
                const Floats inverse = IS_SCALED<Format> ? inverses[first / LANES] : splat(1);
                words = Format::pairs(words * inverse, values(k + 1, first) * inverse);
            }
            store(panel + k / Format::PER_WORD * PANEL + first, words);
        }
    }
}
