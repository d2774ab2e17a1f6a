// The number formats of a product. Each operand is read a word of four bytes at a time, so formats differ only in how
// many values share a word, and in the instruction that multiplies them.
//
// Words are stored as floats, whatever they hold. A format has:
//   PER_WORD, STEP, ROWS  values in a word, words that `add` takes at once, and rows of a tile
//   add                   adds the products of a row's words and a panel's to the sums
//   add_twice             in its place, for integers without VNNI: the same for two vectors of the panel, which it
//                         gets both loaded and in memory
//   encode                a row of floats as words, padded with zeros to whole vectors of values
//   pairs                 for a panel of 16-bit values: two rows of floats, already scaled, as one of words
#pragma once
#include <type_traits>

#include "vectors.h"

enum Precision : int32_t { FP32, BF16, INT8, INT16 };

// A value is its level times `step`, plus `origin`.
struct Scale {
    float step = 1, origin = 0;
};

struct Fp32 {
    static constexpr int PER_WORD = 1, STEP = 1, ROWS = 6;
    using Sums = Floats;

    static Sums add(Sums sums, const Ints* row, const Ints* panel) {
        return multiply_add((Floats)*row, (Floats)*panel, sums);
    }

    template <class Value>
    static Scale encode(const Value* row, Index width, float* words, float = 0) {
        for_vectors(width, [&](Index i, Index n) INLINED { store(words + i, load(row + i, n)); });
        return {};
    }
};

#if HAS_BF16
struct Bf16 {
    static constexpr int PER_WORD = 2, STEP = 1, ROWS = 6;
    using Sums = Floats;

    static Sums add(Sums sums, const Ints* row, const Ints* panel) { return dot_bf16(sums, *row, *panel); }

    static Floats pairs(Floats even, Floats odd) { return bf16_pairs(even, odd); }

    template <class Value>
    static Scale encode(const Value* row, Index width, float* words, float = 0) {
        for_vectors(width, [&](Index i, Index n) INLINED { store_bf16(words + i / 2, load(row + i, n)); });
        return {};
    }
};
#else
using Bf16 = Fp32;  // The weights are widened a panel at a time, so only half as many bytes are read.
#endif

#if HAS_DOT_SHORTS
// For attention in an int8 or int16 model. Each row and column is scaled to a Euclidean length of 32,000, so that every
// value fits 16 bits and, by Cauchy-Schwarz, every sum fits 32, however long the text is.
struct Int16 {
    static constexpr int PER_WORD = 2, STEP = 1, ROWS = 6;
    using Sums = Ints;

#if HAS_VNNI
    static Sums add(Sums sums, const Ints* row, const Ints* panel) { return dot_shorts(sums, *row, *panel); }
#else
    static INLINED void add_twice(Sums* sums, const Ints* row, const Ints* panel, const Ints*) {
        dot_shorts_twice(sums, *row, panel[0], panel[1]);
    }
#endif

    static float step_for(float squares) { return std::sqrt(squares + 1e-36f) / 32000; }

    static Floats step_for(Floats squares) { return root_of(squares + 1e-36f) / 32000; }

    static Floats pairs(Floats even, Floats odd) {
        return (Floats)(((Bits)rounded(even) & 0xffff) | (Bits)rounded(odd) << 16);
    }

    // `squares` is at least the sum of the row's squares.
    static Scale encode(const float* row, Index width, float* words, float squares) {
        float step = step_for(squares), inverse = 1 / step;
        for_vectors(
            width, [&](Index i, Index n) INLINED { store_shorts(words + i / 2, rounded(load(row + i, n) * inverse)); });
        return {step, 0};
    }
};
using IntegerScores = Int16;
#else
using IntegerScores = Fp32;
#endif

// Rows, each over its own range, times signed weights.
struct Int8 {
    static constexpr int PER_WORD = 4;
    using Sums = Ints;

#if HAS_VNNI
    static constexpr int STEP = 1, ROWS = 6;

    static Sums add(Sums sums, const Ints* row, const Ints* panel) { return dot_bytes(sums, *row, *panel); }
#else
    static constexpr int STEP = 2, ROWS = 4;

    // Four products share 16 bits before they are widened, which takes three multiplications where the usual way
    // takes four. The weights' steps are chosen so that no such sum can overflow: see quantize.h.
    static INLINED void add_twice(Sums* sums, const Ints* row, const Ints* panel, const Ints* in_memory) {
        dot_bytes_twice(sums, row, panel, panel[VECTORS], in_memory[VECTORS + 1]);
    }
#endif

    static Scale encode(const float* row, Index width, float* words) {
        Floats low{}, high{}, nans{};
        for_vectors(width, [&](Index i, Index n) INLINED {
            Floats x = load(row + i, n);
            low = smaller(low, x), high = larger(high, x), nans = (Floats)((Ints)nans | (Ints)(x * 0));
        });
        float lowest = across_lanes(low, smaller), highest = across_lanes(high, larger);
        // Zero gets a level of its own: GELU leaves many values there, and they would all be off in one direction.
        float step = (highest - lowest + 1e-30f) / 254 + sum_of(nans), inverse = 1 / step;
        float zero = std::ceil(-lowest * inverse) + LOWEST_BYTE;
        for_vectors(width, [&](Index i, Index n) INLINED {
            store_bytes(words + i / 4, rounded(multiply_add(load(row + i, n), splat(inverse), splat(zero))));
        });
        return {step, -zero * step};
    }
};

template <class Format>
constexpr bool IS_FP32 = std::is_same_v<Format, Fp32>;

template <class Format>
constexpr bool SUMS_INTEGERS = std::is_same_v<typename Format::Sums, Ints>;

template <class Format>
struct InBlocks;  // See blocks.h.

template <class Format>
constexpr bool IS_BLOCKED = std::is_base_of_v<InBlocks<Format>, Format>;

// Whether a tile's results have yet to be multiplied by a step of their row and one of their column.
template <class Format>
constexpr bool IS_SCALED = SUMS_INTEGERS<Format> && !IS_BLOCKED<Format>;

template <class Format>
constexpr Index words_for(Index width) {
    Index words = parts_of(width, Format::PER_WORD);
    if constexpr (IS_BLOCKED<Format>) words += parts_of(width, Format::BLOCK) * Format::HEAD;
    return words;
}

// The words that `encode` may write to, as it ends with a whole vector.
template <class Format>
constexpr Index room_for(Index width) {
    return words_for<Format>(round_up(width, LANES));
}
