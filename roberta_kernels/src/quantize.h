// Rounding a row of weights to int8 levels, which all share one step.
#pragma once
#include "formats.h"

// NaN if any value is NaN or infinite, and otherwise zero.
inline float poison_of(const float* row, Index width) {
    Floats nans{};
    for_vectors(width, [&](Index i, Index n) INLINED { nans += load(row + i, n) * 0; });
    return sum_of(nans);
}

inline float finest_step(const float* row, Index width) {
    Floats most = splat(1e-20f);
    for_vectors(width, [&](Index i, Index n) INLINED { most = larger(most, absolute(load(row + i, n))); });
    return across_lanes(most, larger) / 127 + poison_of(row, width);
}

// Of every eight weights, a tile without VNNI sums numbers 0, 1, 4 and 5 in 16 bits, and so the other four. Inputs are
// at most 255, so the levels of one sign may add up to 128, of which rounding can take 2. That is finer than 7 bits.
inline float portable_step(const float* row, Index width) {
    Floats most = splat(1e-20f);
    const Ints counts = (lane_numbers() & 5) == 0;  // Numbers 0 and 2 of each eight begin a sum.
    for (Index i = 0; i < width; i += std::max(LANES, 8)) {
        Floats above{}, below{};
        UNROLLED for (Index offset : {0, 1, 4, 5}) {
            const Floats x = load(row + i + offset, std::max(Index{0}, width - i - offset));
            above += larger(x, Floats{}), below += larger(-x, Floats{});
        }
        most = larger(most, (Floats)((Ints)larger(above, below) & counts));
    }
    return across_lanes(most, larger) / 126 + poison_of(row, width);
}

// Returns the sum of the levels.
inline float round_to_levels(const float* row, Index width, float step, int8_t* levels) {
    Floats sums{};
    for_vectors(width, [&](Index i, Index n) INLINED {
        const Ints found = rounded(load(row + i, n) / step);
        int8_t bytes[LANES];
        store_bytes(bytes, found);
        std::memcpy(levels + i, bytes, n);
        sums += as_floats(found);
    });
    return sum_of(sums);
}
