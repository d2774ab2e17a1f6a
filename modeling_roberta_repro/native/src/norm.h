// Layer norm.
#pragma once
#include "vectors.h"

struct Norm {
    const float *weight, *bias;
    float epsilon;
};

struct Moments {
    float mean, inverse_deviation;
};

inline Moments normalise(const Norm& norm, const float* row, long width, float* out) {
    Floats sums{}, squares{};
    for_vectors(width, [&](long i, long n) INLINED { sums += load(row + i, n); });
    const float mean = sum_of(sums) / float(width);
    for_vectors(width, [&](long i, long n) INLINED {
        Floats centred = keep_first(load(row + i, n) - mean, n);
        squares += centred * centred;
    });
    const float inverse = 1 / std::sqrt(sum_of(squares) / float(width) + norm.epsilon);
    for_vectors(width, [&](long i, long n) INLINED {
        Floats standard = (load(row + i, n) - mean) * inverse;
        store(out + i, multiply_add(standard, load(norm.weight + i, n), load(norm.bias + i, n)), n);
    });
    return {mean, inverse};
}
