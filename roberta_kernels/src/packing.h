// Making panels: of a matrix's rows or of its columns, in any format.
#pragma once
#include "tile.h"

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

// The same for rows of values, which pass through `staging`, [LANES][room_for(width)], as they are encoded.
template <class Format, class Value>
inline void encode_rows(Strided<Value> rows, Index count, Index width, Matrix staging, float* panel) {
    for (Index first = 0; first < PANEL; first += LANES) {
        const Index few = std::clamp<Index>(count - first, 0, LANES);
        for (Index r = 0; r < few; r++) Format::encode(rows[first + r], width, staging[r]);
        transpose(staging, few, words_for<Format>(width), {panel + first, PANEL}, LANES);
    }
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
