// Layer norm, and for training the dropout and the residual sum before it.
#pragma once
#include "dropout.h"
#include "team.h"

struct Norm {
    const float *weight, *bias;
    float epsilon;
};

struct Moments {
    float mean, inverse_deviation;
};

inline Moments normalise(const Norm& norm, const float* row, Index width, float* out) {
    Floats sums{}, squares{};
    for_vectors(width, [&](Index i, Index n) INLINED { sums += load(row + i, n); });
    const float mean = sum_of(sums) / float(width);
    for_vectors(width, [&](Index i, Index n) INLINED {
        Floats centred = keep_first(load(row + i, n) - mean, n);
        squares += centred * centred;
    });
    const float inverse = 1 / std::sqrt(sum_of(squares) / float(width) + norm.epsilon);
    for_vectors(width, [&](Index i, Index n) INLINED {
        Floats standard = (load(row + i, n) - mean) * inverse;
        store(out + i, multiply_add(standard, load(norm.weight + i, n), load(norm.bias + i, n)), n);
    });
    return {mean, inverse};
}

// On the way forward, sum = residual + dropout(update), and out = norm(sum). All are [rows][width].
struct AddAndNorm {
    Norm norm;
    double probability;  // Of dropout.
    uint64_t seed;
    Index rows, width;
    float* sum;
    Moments* moments;

    void forward(Team& team, View update, const float* residual, float* out) const {
        update.typed([&](auto updates) {
            team.share_rows(rows, [&](Index row) {
                const Dropout::Row mask = Dropout(probability, seed).row(row);
                const Index start = row * width;
                for_vectors(width, [&](Index i, Index n) INLINED {
                    store(sum + start + i, load(residual + start + i, n) + load(updates[row] + i, n) * mask.at(i), n);
                });
                moments[row] = normalise(norm, sum + start, width, out + start);
            });
        });
    }

    // `shares` is [parts][2][width], for the norm's weight and bias. Each part sums a fixed range of rows, so that
    // the result does not depend on the threads.
    void backward(Team& team, const float* grad, View update_grad, float* sum_grad, Index parts, float* shares) const {
        update_grad.typed([&](auto updates) {
            team.share(parts, [&](Index part) {
                float* share = shares + 2 * part * width;
                std::fill_n(share, 2 * width, 0.f);
                for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
                    row_backward(row, grad + row * width, sum_grad + row * width, share);
                    Dropout(probability, seed).row(row).apply(sum_grad + row * width, width, updates[row]);
                }
            });
        });
    }

    void row_backward(Index row, const float* grad, float* out, float* share) const {
        const float mean = moments[row].mean, inverse = moments[row].inverse_deviation;
        auto standard = [&](Index i, Index n) INLINED { return (load(sum + row * width + i, n) - mean) * inverse; };
        auto weighted = [&](Index i, Index n) INLINED { return load(grad + i, n) * load(norm.weight + i, n); };
        Floats plain{}, along{};
        for_vectors(width, [&](Index i, Index n) INLINED {
            const Floats g = load(grad + i, n), x = standard(i, n), w = weighted(i, n);
            plain += w, along += w * x;
            store(share + i, load(share + i, n) + g * x, n);
            store(share + width + i, load(share + width + i, n) + g, n);
        });
        const float shift = sum_of(plain) / float(width), slope = sum_of(along) / float(width);
        for_vectors(width, [&](Index i, Index n) INLINED {
            const Floats centred = weighted(i, n) - shift - standard(i, n) * slope;
            store(out + i, centred * inverse, n);
        });
    }
};
