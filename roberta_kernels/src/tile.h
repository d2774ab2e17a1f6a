// Every product: a few rows times a panel of columns, summed in registers.
//
// A panel is [depth][PANEL] words, so that a tile reads it from front to back.
#pragma once
#include "amx.h"
#include "blocks.h"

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
    Index pace = 0;      // Bytes for each turn of a tile's loop.
};

// The words of depth in one turn.
template <class Format>
constexpr int TURN = IS_WINOGRAD<Format> ? Winograd::TURN : 4;

// A tile's place in its rows and its panel. Two pointers and the stride reach six rows with no further arithmetic.
struct Place {
    const float *rows[2], *panel;
    Index row_bytes;
    const float* next_rows;  // How far the next tile's have been fetched.

    INLINED Place(ConstMatrix from, int count, const float* panel)
        : rows{from[0], from[3]}, panel(panel), row_bytes(from.stride * 4), next_rows(from[count]) {}

    INLINED Ints row(int r, int k) const {
        int word;
        std::memcpy(&word, reinterpret_cast<const char*>(rows[r / 3] + k) + r % 3 * row_bytes, sizeof word);
        return Ints{} + word;
    }
    INLINED const Ints* columns(int k) const { return reinterpret_cast<const Ints*>(panel + k * PANEL); }

    INLINED void advance(int words) {
        rows[0] += words, rows[1] += words, panel += words * PANEL;
        asm("" : "+r"(rows[0]), "+r"(rows[1]), "+r"(panel), "+r"(row_bytes));  // Or the compiler finds longer ways.
    }
};

template <class Format, int ROWS>
inline INLINED void add_step(typename Format::Sums (&sums)[ROWS][VECTORS], const Place& place, int k) {
    Ints columns[Format::STEP * VECTORS], row[Format::STEP];
    UNROLLED for (int v = 0; v < Format::STEP * VECTORS; v++) columns[v] = place.columns(k)[v];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int s = 0; s < Format::STEP; s++) row[s] = place.row(r, k + s);
        if constexpr (SUMS_INTEGERS<Format> && !HAS_VNNI) {
            UNROLLED for (int v = 0; v < VECTORS; v += 2)
                Format::add_twice(sums[r] + v, row, columns + v, place.columns(k) + v);
        } else {
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = Format::add(sums[r][v], row, columns + v);
        }
    }
}

// Three inputs by Winograd's inner product: a pair, and one alone.
template <bool BY_SUMS, int ROWS>
inline INLINED void add_three(Floats (&sums)[ROWS][VECTORS], const Place& place, int k) {
    Floats b0[VECTORS], b1[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        b0[v] = (Floats)place.columns(k)[v];
        b1[v] = (Floats)place.columns(k + 1)[v];
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        const Floats a0 = (Floats)place.row(r, k), a1 = (Floats)place.row(r, k + 1);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const Floats left = BY_SUMS ? a0 + b1[v] : a0 - b1[v], right = BY_SUMS ? b0[v] + a1 : b0[v] - a1;
            add_product(sums[r][v], left, right);
        }
    }
    add_step<Winograd>(sums, place, k + 2);
}

template <class Format, int ROWS>
inline INLINED void add_words(typename Format::Sums (&sums)[ROWS][VECTORS], Place& place, Index words, Ahead& ahead) {
    for (Index turns = words / TURN<Format>; turns > 0; turns--, ahead.next += ahead.pace) {
        constexpr int LINES = parts_of(TURN<Format> * PANEL, 64);
        UNROLLED for (int line = 0; line < LINES; line++) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead.next + 64 * line), 0, 2);
        }
        if constexpr (SUMS_INTEGERS<Format>) {  // These tiles are too quick to wait for their rows.
            UNROLLED for (int i = 0; i < ROWS * TURN<Format>; i += 16) __builtin_prefetch(place.next_rows + i, 0, 2);
            place.next_rows += ROWS * TURN<Format>;
        }
        if constexpr (IS_WINOGRAD<Format>) {
            add_three<true>(sums, place, 0);
            add_three<false>(sums, place, 3);
        } else {
            UNROLLED for (int k = 0; k < TURN<Format>; k += Format::STEP) add_step<Format>(sums, place, k);
        }
        place.advance(TURN<Format>);
    }
    for (Index rest = words % TURN<Format>; rest > 0; rest -= Format::STEP) {
        add_step<Format>(sums, place, 0);
        place.advance(Format::STEP);
    }
}

// Writes [ROWS][PANEL] sums, or adds to them.
template <class Format, int ROWS>
__attribute__((noinline)) void tile(ConstMatrix rows, const float* panel, Index depth, Matrix out, bool adding,
                                    Ahead ahead) {
    Place place(rows, ROWS, panel);
    Floats totals[ROWS][VECTORS];
    auto for_sums = [](auto work) INLINED {
        UNROLLED for (int r = 0; r < ROWS; r++) { UNROLLED for (int v = 0; v < VECTORS; v++) work(r, v); }
    };
    if constexpr (IS_BLOCKED<Format>) {
        for_sums([&](int r, int v) INLINED { totals[r][v] = Floats{}; });
        asm("" : : "r"(totals) : "memory");  // They wait in memory, since the sums need every register.
        for (Index left = depth; left > 0; left -= words_for<Format>(Format::BLOCK)) {
            typename Format::Sums sums[ROWS][VECTORS] = {};
            const Place head = place;
            place.advance(Format::HEAD);
            add_words<Format>(sums, place, std::min(left, words_for<Format>(Format::BLOCK)) - Format::HEAD, ahead);
            for_sums([&](int r, int v) INLINED {
                auto of_row = [&](int k) INLINED { return (Floats)head.row(r, k); };
                auto of_columns = [&](int k) INLINED { return (Floats)head.columns(k)[v]; };
                totals[r][v] = Format::restored(sums[r][v], of_row, of_columns, totals[r][v]);
            });
            asm("" : : "r"(totals) : "memory");
        }
    } else {
        typename Format::Sums sums[ROWS][VECTORS] = {};
        add_words<Format>(sums, place, depth, ahead);
        for_sums([&](int r, int v) INLINED { totals[r][v] = __builtin_convertvector(sums[r][v], Floats); });
    }
    if (adding) for_sums([&](int r, int v) INLINED { totals[r][v] += load(out[r] + v * LANES); });
    for_sums([&](int r, int v) INLINED { store(out[r] + v * LANES, totals[r][v]); });
}

// The product of up to Format::ROWS rows. Each count has its own tile, so that no row is computed in vain.
template <class Format, int ROWS = Format::ROWS>
inline void multiply_few(ConstMatrix rows, Index count, const float* panel, Index depth, Matrix out, Ahead& ahead,
                         bool adding = false) {
    if constexpr (ROWS > 1) {
        if (count < ROWS) return multiply_few<Format, ROWS - 1>(rows, count, panel, depth, out, ahead, adding);
    }
    // One long sum of floats would round more than a BLAS does.
    const Index stretch = IS_SCALED<Format> || IS_BLOCKED<Format> ? depth : 768;
    for (Index k = 0; k < depth; k += stretch) {
        Index words = std::min(stretch, depth - k);
        tile<Format, ROWS>(rows.from(0, k), panel + k * PANEL, words, out, adding || k, ahead);
        ahead.next += ahead.pace * (words / TURN<Format>);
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

// A tile of a linear layer in inference, on AMX if the format says so. Vectors take the depth that is left over.
template <class Format>
inline void multiply_tile(ConstMatrix rows, Index count, const float* panel, Index depth, Matrix out, Ahead& ahead) {
#if HAS_AMX
    if constexpr (IS_ON_AMX<Format>) {
        const Index whole = depth / AMX_SIDE * AMX_SIDE;
        amx_tile<Format>(rows, count, panel, whole, out);
        multiply<typename Format::Base>(rows.from(0, whole), count, panel + whole * PANEL, depth - whole, out, true);
    } else
#endif
        multiply_few<Format>(rows, count, panel, depth, out, ahead);
}
