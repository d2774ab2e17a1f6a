// Attention, for one head of one sequence at a time. Its keys and values become panels, and its queries pass a few at
// a time, so that scores never leave the cache.
#pragma once
#include "dropout.h"
#include "team.h"

constexpr Index QUERIES = 24;

struct Sequences {
    const Index* starts;  // [count + 1], in rows.
    Index count;

    Index length(Index sequence) const { return starts[sequence + 1] - starts[sequence]; }

    Index longest() const {
        Index longest = 0;
        for (Index sequence = 0; sequence < count; sequence++) longest = std::max(longest, length(sequence));
        return longest;
    }
};

// Each is [T, heads * width].
struct Projections {
    ConstMatrix query, key, value;

    Projections from(Index row, Index column) const {
        return {query.from(row, column), key.from(row, column), value.from(row, column)};
    }
};

// The right side of a product, as panels side by side, with each column's step.
template <class Format>
class Panels {
  public:
    Panels(Index most_columns, Index most_depth)
        : words(parts_of(most_columns, PANEL), most_depth * PANEL), steps(1, round_up(most_columns, PANEL)) {}

    // From [count, length] floats, to multiply by their transpose.
    void take_rows(ConstMatrix rows, Index count, Index length) {
        columns = count, depth = length;
        for (Index first = 0; first < columns; first += PANEL) {
            float* panel = words[first / PANEL];
            pack_rows(rows.from(first), std::min<Index>(PANEL, columns - first), depth, panel);
            if (!IS_FP32<Format>) pack_columns<Format>(Matrix{panel, PANEL}, PANEL, depth, panel, steps[0] + first);
        }
    }

    // From [length, count] floats.
    void take_columns(ConstMatrix from, Index count, Index length) {
        columns = count, depth = length;
        for (Index first = 0; first < columns; first += PANEL) {
            pack_columns<Format>(from.from(0, first), columns - first, depth, words[first / PANEL], steps[0] + first);
        }
    }

    // `out` has room for whole panels.
    void multiply_into(Matrix out, ConstMatrix rows, Index count, bool adding = false) const {
        for (Index first = 0; first < columns; first += PANEL) {
            multiply<Format>(rows, count, words[first / PANEL], words_for<Format>(depth), out.from(0, first), adding);
        }
    }

    // A vector of such a product, times its columns' steps.
    INLINED Floats scaled(const float* sums, Index column) const {
        return IS_SCALED<Format> ? load(sums + column) * load(steps[0] + column) : load(sums + column);
    }

  private:
    Scratch words, steps;
    Index columns = 0, depth = 0;
};

// What the backward pass needs to compute a row of the softmax again.
struct Softmax {
    float peak, inverse_sum;
};

// One thread's room for attention.
template <class Format>
class Head {
  public:
    Head(Index longest, Index width)
        : width(width),
          keys(longest, width),
          values(width, longest),
          scores(QUERIES, round_up(longest, PANEL)),
          mixed(QUERIES, round_up(width, PANEL)),
          words(QUERIES, round_up(std::max(longest, width), LANES)) {}

    void attend(Projections in, Index length, Matrix context, Dropout dropout = {}, Softmax* rows = nullptr) {
        keys.take_rows(in.key, length, width);
        values.take_columns(in.value, width, length);
        for (Index first = 0; first < length; first += QUERIES) {
            const Index count = std::min(QUERIES, length - first);
            float sums[QUERIES];
            for (Index r = 0; r < count; r++) {
                sums[r] = IS_SCALED<Format> ? dot(in.query[first + r], in.query[first + r], width) : 0;
            }
            keys.multiply_into(scores.matrix(), encoded(in.query.from(first), count, width, sums), count);
            for (Index r = 0; r < count; r++) {
                const float peak = highest(scores[r], length);
                sums[r] = exponentiate(scores[r], length, peak, steps[r]);
                if (rows) rows[first + r] = {peak, 1 / sums[r]};
                if (dropout.drops()) dropout.row(first + r).apply(scores[r], length, scores[r]);
            }
            // No numerator is above 1, so their sum bounds that of their squares.
            values.multiply_into(mixed.matrix(), encoded(scores.matrix(), count, length, sums), count);
            for (Index r = 0; r < count; r++) {
                const float factor = steps[r] / sums[r];
                for_vectors(width, [&](Index i, Index n) INLINED {
                    store(context[first + r] + i, values.scaled(mixed[r], i) * factor, n);
                });
            }
        }
    }

  private:
    Index width;
    Panels<Format> keys, values;
    Scratch scores, mixed, words;
    float steps[QUERIES] = {};  // Of the rows that were encoded last.

    ConstMatrix encoded(ConstMatrix rows, Index count, Index length, const float* squares) {
        if constexpr (IS_FP32<Format>) {
            std::fill_n(steps, count, 1.f);
            return rows;
        } else {
            for (Index r = 0; r < count; r++) steps[r] = Format::encode(rows[r], length, words[r], squares[r]).step;
            return words.matrix();
        }
    }

    float highest(const float* row, Index length) const {
        Floats peaks = splat(-INFINITY);
        for_vectors(length, [&](Index i, Index n) INLINED {
            const Floats scaled = keys.scaled(row, i);
            peaks = larger(peaks, keep_first(scaled, n, -INFINITY));
        });
        return across_lanes(peaks, larger);
    }

    // Turns a row of scores into the softmax's numerators, and returns their sum.
    float exponentiate(float* row, Index length, float peak, float step) const {
        const float factor = step * LOG2_E / std::sqrt(float(width));
        Floats sums{};
        for_vectors(length, [&](Index i, Index n) INLINED {
            Floats numerators = keep_first(power_of_two((keys.scaled(row, i) - peak) * factor), n);
            store(row + i, numerators);
            sums += numerators;
        });
        return sum_of(sums);
    }
};

template <class Format>
class Attention {
  public:
    Attention(int threads, Index longest, Index heads, Index width) : heads(heads), width(width) {
        for (int thread = 0; thread < threads; thread++) rooms.emplace_back(longest, width);
    }

    // Row 0 of each matrix is the first sequence's first.
    void attend(Team& team, Sequences sequences, Projections in, Matrix context) {
        team.share(sequences.count * heads, [&](Index item) {
            const Index sequence = item / heads, column = item % heads * width;
            const Index row = sequences.starts[sequence] - sequences.starts[0];
            rooms[team.rank].attend(in.from(row, column), sequences.length(sequence), context.from(row, column));
        });
    }

  private:
    Index heads, width;
    std::vector<Head<Format>> rooms;
};
