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

    // The words of one output's weights. Those for a format in blocks are floats until they are packed.
    template <class Format>
    Index stored_words(bool in_panels) const {
        if (IS_BLOCKED<Format> && !in_panels) return inputs;
        return is_widened() ? inputs / 2 : words_for<Format>(inputs);
    }

    // The rows have no say in this, so that a text gives the same bits in any batch.
    bool is_by_winograd() const { return precision == FP32 && Winograd::pays(std::min(outputs, inputs)); }

    // Whether the weights are pairs of bf16, and the product is in fp32.
    bool is_widened() const { return precision == BF16 && IS_FP32<Bf16>; }
};

// The rows that a product reads: the floats themselves, or their words in a narrower format.
template <class Format>
class Operand {
  public:
    Operand(Index rows, Index width, int threads)
        : words(IS_FP32<Format> ? 0 : round_up(rows, Format::ROWS), room_for<Format>(width)),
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

    ConstMatrix matrix() const { return words.matrix(); }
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

// Each thread's room to make a panel of weights in.
template <class Format>
class Packer {
  public:
    Packer(int threads, Index most_inputs)
        : panels(threads, std::max(most_inputs, words_for<Format>(most_inputs)) * PANEL),
          staging(IS_BLOCKED<Format> ? threads * LANES : 0, room_for<Format>(most_inputs)) {}

    float* panel(const Team& team) const { return panels[team.rank]; }

    // Writes the panel of a layer that is not packed, from `column` on.
    template <class Stored>
    void pack(const Team& team, const Linear& linear, Index column, float* to) const {
        const Index stored = linear.stored_words<Stored>(false),
                    count = std::min<Index>(PANEL, linear.outputs - column);
        const ConstMatrix rows{linear.weight + column * stored, stored};
        if constexpr (IS_BLOCKED<Stored>) {
            encode_rows<Stored>(rows, count, linear.inputs, staging.matrix().from(team.rank * LANES), to);
        } else {
            pack_rows(rows, count, stored, to);
        }
    }

  private:
    Scratch panels, staging;
};

// More rows than this no longer stay in the cache while the weights pass.
constexpr Index BLOCK_ROWS = 768;
// Weights this small are cheap to read again, so there each thread keeps to a few rows, which stay in its own cache.
constexpr Index SMALL_WEIGHT_WORDS = 1 << 18, FEW_ROWS = 132;

// Calls finish(sums, place, lanes) for each vector of `out`, with the bias added. `rows` must have been encoded
// into `operand`. `Format` is that of the product, and differs from `Usual` for a small layer beside Winograd's.
template <class Usual, class Finish, class Format = Usual>
void apply(Team& team, const Linear& linear, ConstMatrix rows, Index count, const Operand<Usual>& operand,
           const Packer<Usual>& packer, Matrix out, Finish finish) {
    if constexpr (IS_WINOGRAD<Format>) {
        if (!linear.is_by_winograd())
            return apply<Usual, Finish, Fp32>(team, linear, rows, count, operand, packer, out, finish);
    }
    if (!count) return;
    const Index depth = words_for<Format>(linear.inputs), stored = linear.stored_words<Format>(linear.packed);
    const Index columns = parts_of(linear.outputs, PANEL);
    const bool is_small = linear.packed && !linear.is_widened() && linear.outputs * depth <= SMALL_WEIGHT_WORDS;
    const Index blocks =
        std::max(parts_of(count, is_small ? FEW_ROWS : BLOCK_ROWS), parts_of(4 * (team.size - 1), columns));
    const Index block_rows = round_up(parts_of(count, blocks), Format::ROWS);
    if (!IS_FP32<Format>) rows = operand.matrix();

    team.share(parts_of(count, block_rows) * columns, [&](Index item) {
        const Index first = item / columns * block_rows, end = std::min(count, first + block_rows);
        const Index column = item % columns * PANEL, width = std::min<Index>(PANEL, linear.outputs - column);
        const float* panel = linear.weight + column * stored;
        const Index panel_bytes = PANEL * stored * sizeof(float), tiles = parts_of(end - first, Format::ROWS);
        const Index pace = std::min<Index>(TURN<Format> * PANEL, parts_of(TURN<Format> * panel_bytes, depth * tiles));
        Ahead ahead{reinterpret_cast<uintptr_t>(panel) + panel_bytes, pace};
        float* own = packer.panel(team);
        if (!linear.packed) {
            float* to = own + (linear.is_widened() ? stored * PANEL : 0);
            packer.template pack<Format>(team, linear, column, to);
            panel = to;
        }
        if (linear.is_widened()) widen_bf16(panel, stored, own), panel = own;

        [[maybe_unused]] const AmxRegisters<Format> registers{};
        for (Index row = first; row < end; row += Format::ROWS) {
            const Index few = std::min<Index>(Format::ROWS, end - row);
            for (Index r = row; r < row + few; r++) {
                for (Index i = 0; i < width; i += 16) __builtin_prefetch(out[r] + column + i, 1);
            }
            alignas(64) float sums[Format::ROWS][PANEL];
            multiply_tile<Format>(rows.from(row), few, panel, depth, {sums[0], PANEL}, ahead);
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
    const Packer<Format> packer(threads, linear.inputs);
    Team::run(threads, [&](Team& team) {
        operand.encode_all(team, rows, count, linear);
        if (with_gelu) {
            apply(team, linear, rows, count, operand, packer, out, WRITE_GELU<Format>);
        } else {
            apply(team, linear, rows, count, operand, packer, out, WRITE);
        }
    });
}

template <class Format>
void pack_weights(int threads, const Linear& linear, float* panels) {
    const Packer<Format> packer(threads, linear.inputs);
    Team::run(threads, [&](Team& team) {
        team.share(parts_of(linear.outputs, PANEL), [&](Index item) {
            float* panel = panels + item * PANEL * linear.stored_words<Format>(true);
            packer.template pack<Format>(team, linear, item * PANEL, panel);
        });
    });
}
