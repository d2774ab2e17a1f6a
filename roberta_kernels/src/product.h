// A product of two of torch's matrices, either of which may be transposed: the three products of a linear layer in
// training. Both sides are rearranged and rounded a block at a time, so no copy of a whole weight is made.
#pragma once
#include "team.h"

// out [rows][columns] = left [rows][depth] * right [depth][columns] * scale, plus `bias`, or plus `out` if `adding`.
struct Product {
    View left, right, out;
    bool left_transposed, right_transposed;
    Index rows, columns, depth;
    const float* bias;  // May be null.
    float scale;
    bool adding;       // Needs `out` in fp32.
    bool gelu;         // Of the result.
    View slopes;       // GELU's derivative, like `out`. May be null.
    float* left_sums;  // [rows]: adds each row's sum, times `scale`, which is a bias's gradient. May be null.
};

template <class Format>
class Multiplier {
  public:
    Multiplier(int threads, const Product& job)
        : job(job),
          // A sum in several parts passes through `out`, where bf16 would round it each time.
          block_depth(job.out.is_bf16 ? job.depth : evenly(job.depth, BLOCK_WORDS * Format::PER_WORD, DEPTH_MULTIPLE)),
          most_words(round_up(room_for<Format>(block_depth), LANES)),
          block_rows(evenly(job.rows, BLOCK_ROWS, PANEL)),
          left(block_rows, most_words),
          panels(threads, (most_words + (IS_BLOCKED<Format> ? DEPTH_MULTIPLE : 0)) * PANEL),
          staging(threads * LANES, most_words) {}

    void run(Team& team) const {
        const Index across = parts_of(job.columns, PANEL),
                    cuts = std::max(Index{1}, parts_of(4 * (team.size - 1), across));
        for (Index row = 0; row < job.rows; row += block_rows) {
            for (Index k = 0; k < job.depth; k += block_depth) {
                const Block block{row, std::min(block_rows, job.rows - row), k, std::min(block_depth, job.depth - k)};
                const Index cut_rows = round_up(parts_of(block.rows, cuts), Format::ROWS);
                take_left(team, block);
                team.share(parts_of(block.rows, cut_rows) * across, [&](Index item) {
                    const Index first = item / across * cut_rows, column = item % across * PANEL;
                    take_right(team, block, column);
                    job.out.typed([&](auto out) {
                        multiply_panel(block, first, std::min(block.rows, first + cut_rows), panels[team.rank], column,
                                       out);
                    });
                });
            }
        }
    }

  private:
    static constexpr Index BLOCK_WORDS = 768, BLOCK_ROWS = 1088;
    // For int16, this is whole blocks. A panel has room for one more, since each passes through it as floats.
    static constexpr Index DEPTH_MULTIPLE = IS_BLOCKED<Format> ? 128 : 2 * LANES;

    struct Block {
        Index first_row, rows, first_k, depth;
    };

    const Product& job;
    Index block_depth, most_words, block_rows;
    Scratch left, panels, staging;

    // The size of equal parts of at most about `most`.
    static Index evenly(Index count, Index most, Index multiple) {
        return round_up(parts_of(count, parts_of(count, most)), multiple);
    }

    // Makes a panel of `count` columns, and adds each one's sum, times the scale, to `sums` unless that is null.
    template <class Value>
    void pack_ahead(Strided<Value> from, Index count, Index depth, float* panel, float* sums = nullptr) const {
        Floats totals[VECTORS] = {};
        // The processor does not foresee reads that run down a column, so each few rows ask for later ones.
        auto pack = [&](auto format, Index first, Index end, float* to) {
            constexpr Index FEW = 8, AHEAD = 24;
            for (Index k = first; k < end; k += FEW) {
                for (Index later = k + AHEAD; later < std::min(depth, k + AHEAD + FEW); later++) {
                    for (Index i = 0; i < count; i += 64 / sizeof(Value)) __builtin_prefetch(from[later] + i);
                    __builtin_prefetch(from[later] + count - 1);
                }
                const Index few = std::min(FEW, end - k);
                pack_columns<decltype(format)>(from.from(k), count, few, to + (k - first) / format.PER_WORD * PANEL);
                for (Index r = k; sums && r < k + few; r++) {
                    UNROLLED for (Index i = 0; i < PANEL; i += LANES) {
                        if (i < count) totals[i / LANES] += load(from[r] + i, count - i);
                    }
                }
            }
        };
        if constexpr (IS_BLOCKED<Format>) {
            for (Index k = 0; k < depth; k += Format::BLOCK) {
                const Index end = std::min(depth, k + Format::BLOCK);
                float* head = panel + words_for<Format>(k) * PANEL;
                pack(Fp32{}, k, end, head + Format::HEAD * PANEL);
                Format::encode_columns(head, end - k);
            }
        } else {
            pack(Format{}, 0, depth, panel);
        }
        UNROLLED for (Index i = 0; i < PANEL; i += LANES) {
            if (!sums || i >= count) break;
            store(sums + i, multiply_add(totals[i / LANES], splat(job.scale), load(sums + i, count - i)), count - i);
        }
    }

    void take_left(Team& team, Block block) const {
        job.left.typed([&](auto from) {
            if (!job.left_transposed) {
                return team.share_rows(block.rows, [&](Index row) {
                    const auto* values = from[block.first_row + row] + block.first_k;
                    Format::encode(values, block.depth, left[row]);
                    if (job.left_sums) add_sum(block.first_row + row, values, block.depth);
                });
            }
            team.share(parts_of(block.rows, PANEL), [&](Index item) {
                const Index first = item * PANEL, count = std::min<Index>(PANEL, block.rows - first);
                const Index words = words_for<Format>(block.depth), whole = round_up(words, LANES);
                float* panel = panels[team.rank];
                float* sums = job.left_sums ? job.left_sums + block.first_row + first : nullptr;
                pack_ahead(from.from(block.first_k, block.first_row + first), count, block.depth, panel, sums);
                std::fill(panel + words * PANEL, panel + whole * PANEL, 0.f);
                transpose({panel, PANEL}, whole, PANEL, left.matrix().from(first), whole);
            });
        });
    }

    template <class Value>
    void add_sum(Index row, const Value* values, Index depth) const {
        Floats sums{};
        for_vectors(depth, [&](Index i, Index n) INLINED { sums += load(values + i, n); });
        job.left_sums[row] += sum_of(sums) * job.scale;
    }

    void take_right(const Team& team, Block block, Index column) const {
        const Index count = std::min<Index>(PANEL, job.columns - column);
        float* panel = panels[team.rank];
        job.right.typed([&](auto from) {
            if (!job.right_transposed) {
                return pack_ahead(from.from(block.first_k, column), count, block.depth, panel);
            }
            if constexpr (IS_FP32<Format> && std::is_same_v<decltype(from), Matrix>) {
                return pack_rows(from.from(column, block.first_k), count, block.depth, panel);
            }
            const Matrix rows = staging.matrix().from(team.rank * LANES);
            encode_rows<Format>(from.from(column, block.first_k), count, block.depth, rows, panel);
        });
    }

    template <class Value>
    void multiply_panel(Block block, Index first, Index end, const float* panel, Index column,
                        Strided<Value> all) const {
        const Index width = std::min<Index>(PANEL, job.columns - column);
        const bool adding = job.adding || block.first_k, gelu = job.gelu && block.first_k + block.depth == job.depth;
        const float *bias = block.first_k ? nullptr : job.bias, scale = job.scale;
        const Strided<Value> out = all.from(block.first_row, column);
        Value* const slopes =
            gelu && job.slopes.data ? static_cast<Value*>(job.slopes.from(block.first_row, column).data) : nullptr;
        Ahead nothing{reinterpret_cast<uintptr_t>(panel)};
        for (Index row = first; row < end; row += Format::ROWS) {
            const Index few = std::min<Index>(Format::ROWS, end - row);
            for (Index r = row; r < row + few; r++) {
                for (Index i = 0; i < width; i += 64 / sizeof(Value)) {
                    __builtin_prefetch(out[r] + i, 1);
                    if (slopes) __builtin_prefetch(slopes + r * out.stride + i, 1);
                }
            }
            alignas(64) float sums[Format::ROWS][PANEL];
            multiply_few<Format>(left.matrix().from(row), few, panel, words_for<Format>(block.depth), {sums[0], PANEL},
                                 nothing);
            for_vectors(width, [&](Index i, Index n) INLINED {
                const Floats offset = bias ? load(bias + column + i, n) : Floats{};
                for (Index r = row; r < row + few; r++) {
                    Floats x = multiply_add(load(sums[r - row] + i), splat(scale), offset);
                    if (adding) x += load(out[r] + i, n);
                    if (slopes) store(slopes + r * out.stride + i, gelu_slope(x), n);
                    store(out[r] + i, gelu ? ::gelu(x) : x, n);
                }
            });
        }
    }
};
