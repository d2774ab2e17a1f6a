// The cross-entropy over the vocabulary.
#pragma once
#include "vectors.h"

// Returns the loss of a row of logits, and leaves its gradient in their place. `room` is as long as the row.
template <class Value>
inline float row_loss(Value* logits, Index width, Index target, float* room) {
    Floats peaks = splat(-INFINITY), sums{};
    for_vectors(width, [&](Index i, Index n) INLINED {
        const Floats x = load(logits + i, n);
        peaks = larger(peaks, keep_first(x, n, -INFINITY));
    });
    const float peak = across_lanes(peaks, larger), chosen = load(logits + target, 1)[0];
    double total = 0;  // Thousands of small terms would vanish beside a float that is near 1.
    for_vectors(width, [&](Index i, Index n) INLINED {
        const Floats numerators = keep_first(power_of_two((load(logits + i, n) - peak) * LOG2_E), n);
        store(room + i, numerators, n);
        sums += numerators;
        if (i % 1024 == 0) total += sum_of(sums), sums = Floats{};
    });
    total += sum_of(sums);
    room[target] = float(room[target] - total);
    const float inverse = float(1 / total);
    for_vectors(width, [&](Index i, Index n) INLINED { store(logits + i, load(room + i, n) * inverse, n); });
    return float(peak - chosen + std::log(total));
}
