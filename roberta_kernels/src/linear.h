// A linear layer: rows [T, I] times weights [O, I]. Bias, scaling and what follows are done as each tile ends.
#pragma once
#include "team.h"

// Packed weights are stored as panels. Others stay in a checkpoint's rows, and become a panel just before it is used.
struct Linear {
    const float* weight;
    const float* bias;
    const float* column_steps;  // int8: [2][O], each column's step, and its weights' sum.
    const float* smoothing;     // int8: [2][I], what to multiply each feature by, and then to add. May be null.
    Index outputs, inputs;
    Precision precision;
    bool packed;

    Index stored_words() const { return inputs / (precision == INT8 ? 4 : precision == BF16 ? 2 : 1); }

    // Whether the weights are pairs of bf16, and the product is in fp32.
    bool is_widened() const { return precision == BF16 && IS_FP32<Bf16>; }
};

// The rows that a product reads: the floats themselves, or their words in a narrower format.
template <class Format>
class Operand {
  public:
    Operand(Index rows, Index width, int threads)
        : words(IS_FP32<Format> ? 0 : rows, words_for<Format>(round_up(width, LANES))),
          evened(threads, width),
          scales(rows) {}

    void encode(const Team& team, ConstMatrix rows, Index row, const Linear& reader) {
        if constexpr (!IS_FP32<Format>) {
            const float* values = rows[row];
            if (const float* smoothing = reader.smoothing) {
                float* to = evened[team.rank];
                for_vectors(reader.inputs, [&](Index i, Index n) INLINED {
                    Floats factor = load(smoothing + i, n), offset = load(smoothing + reader.inputs + i, n);
                    store(to + i, multiply_add(load(values + i, n), factor, offset));
                });
                values = to;
            }
            scales[row] = Format::encode(values, reader.inputs, words[row]);
        }
    }

    void encode_all(Team& team, ConstMatrix rows, Index count, const Linear& reader) {
        if constexpr (!IS_FP32<Format>) team.share_rows(count, [&](Index row) { encode(team, rows, row, reader); });
    }

    ConstMatrix words_of(ConstMatrix rows) const { return IS_FP32<Format> ? rows : ConstMatrix(words.matrix()); }
    Scale scale(Index row) const { return scales[row]; }

  private:
    Scratch words, evened;
    Buffer<Scale> scales;
};

// `from` may be the second half of `panel`.
inline void widen_bf16(const float* from, Index words, float* panel) {
    for (Index k = 0; k < words; k++) {
        UNROLLED for (int i = 0; i < PANEL; i += LANES) {
            Bits pairs = (Bits)load(from + k * PANEL + i);
            store(panel + 2 * k * PANEL + i, (Floats)(pairs << 16));
            store(panel + (2 * k + 1) * PANEL + i, (Floats)(pairs & 0xffff0000));
        }
    }
}

// More rows than this no longer stay in the cache while the weights pass.
constexpr Index BLOCK_ROWS = 768;
// Weights this small are cheap to read again, so there each thread keeps to a few rows, which stay in its own cache.
constexpr Index SMALL_WEIGHT_WORDS = 1 << 18, FEW_ROWS = 132;

// Calls finish(sums, place, lanes) for each vector of `out`, with the bias added. `rows` must have been encoded
// into `operand`. `panels` has room for a panel for each thread.
template <class Format, class Finish>
void apply(Team& team, const Linear& linear, ConstMatrix rows, Index count, const Operand<Format>& operand,
           const Scratch& panels, Matrix out, Finish finish) {
    if (!count) return;
    const Index depth = words_for<Format>(linear.inputs), stored = linear.stored_words();
    const Index columns = parts_of(linear.outputs, PANEL);
    const bool is_small = linear.packed && !linear.is_widened() && linear.outputs * depth <= SMALL_WEIGHT_WORDS;
    const Index blocks =
        std::max(parts_of(count, is_small ? FEW_ROWS : BLOCK_ROWS), parts_of(4 * (team.size - 1), columns));
    const Index block_rows = round_up(parts_of(count, blocks), Format::ROWS);
    rows = operand.words_of(rows);

    team.share(parts_of(count, block_rows) * columns, [&](Index item) {
        const Index first = item / columns * block_rows, end = std::min(count, first + block_rows);
        const Index column = item % columns * PANEL, width = std::min<Index>(PANEL, linear.outputs - column);
        const float* panel = linear.weight + column * stored;
        Ahead ahead{
            reinterpret_cast<uintptr_t>(panel) + PANEL * stored * sizeof(float),
            std::min(Index{4} * PANEL, parts_of(16 * PANEL * stored, depth * parts_of(end - first, Format::ROWS)))};
        float* own = panels[team.rank];
        if (!linear.packed) {
            float* to = own + (depth - stored) * PANEL;
            pack_rows({panel, stored}, width, stored, to);
            panel = to;
        }
        if (linear.is_widened()) widen_bf16(panel, stored, own), panel = own;

        for (Index row = first; row < end; row += Format::ROWS) {
            const Index few = std::min<Index>(Format::ROWS, end - row);
            for (Index r = row; r < row + few; r++) {
                for (Index i = 0; i < width; i += 16) __builtin_prefetch(out[r] + column + i, 1);
            }
            alignas(64) float sums[Format::ROWS][PANEL];
            multiply_few<Format>(rows.from(row), few, panel, depth, {sums[0], PANEL}, ahead);
            for_vectors(width, [&](Index i, Index n) INLINED {
                const Floats bias = linear.bias ? load(linear.bias + column + i, n) : Floats{};
                Floats steps{}, totals{};
                if constexpr (IS_SCALED<Format>) {
                    steps = load(linear.column_steps + column + i, n);
                    totals = load(linear.column_steps + linear.outputs + column + i, n);
                }
                UNROLLED for (int r = 0; r < Format::ROWS; r++) {
                    if (r == few) break;
                    Floats sum = load(sums[r] + i);
                    if constexpr (IS_SCALED<Format>) {
                        const Scale scale = operand.scale(row + r);
                        sum = multiply_add(sum * scale.step, steps, totals * scale.origin);
                    }
                    finish(sum + bias, out[row + r] + column + i, n);
                }
            });
        }
    });
}

constexpr auto WRITE = [](Floats x, float* to, Index n) INLINED { store(to, x, n); };
template <class Format>
constexpr auto WRITE_GELU = [](Floats x, float* to, Index n)
                                INLINED { store(to, IS_SCALED<Format> ? rough_gelu(x) : gelu(x), n); };
constexpr auto ADD = [](Floats x, float* to, Index n) INLINED { store(to, x + load(to, n), n); };

template <class Format>
void run_linear(int threads, const Linear& linear, ConstMatrix rows, Index count, Matrix out, bool with_gelu) {
    Operand<Format> operand(count, linear.inputs, threads);
    Scratch panels(threads, linear.inputs * PANEL);
    Team::run(threads, [&](Team& team) {
        operand.encode_all(team, rows, count, linear);
        if (with_gelu) {
            apply(team, linear, rows, count, operand, panels, out, WRITE_GELU<Format>);
        } else {
            apply(team, linear, rows, count, operand, panels, out, WRITE);
        }
    });
}

// Stores rows of `depth` words as panels.
inline void pack_weights(int threads, const float* rows, Index count, Index depth, float* panels) {
    Team::run(threads, [&](Team& team) {
        team.share(parts_of(count, PANEL), [&](Index panel) {
            Index first = panel * PANEL;
            pack_rows({rows + first * depth, depth}, std::min<Index>(PANEL, count - first), depth,
                      panels + first * depth);
        });
    });
}
