// Formats that pass fp32's multiply-add peak. They cut a row or a column into blocks, and scale each by itself.
//
// A block's words follow a head, which says how it was scaled. In a panel, the head is so many more rows. Beyond what
// formats.h lists, such a format has:
//   BLOCK, HEAD     the values in a block, and the words of its head
//   encode_block    one block of a row
//   encode_columns  one block of a panel, in place. Its values lie behind the head, as floats
//   restored        adds a block's sums, as true products, to a total. It is given functions that read the heads' words
#pragma once
#include <utility>

#include "formats.h"

template <class Format>
struct InBlocks {
    template <class Value>
    static Scale encode(const Value* row, Index width, float* words) {
        for (Index i = 0; i < width; i += Format::BLOCK) {
            Format::encode_block(row + i, std::min(Format::BLOCK, width - i), words + words_for<Format>(i));
        }
        return {};
    }
};

#if HAS_DOT_SHORTS
// 16-bit integers. A block's Euclidean length is at most 46,000 levels, so by Cauchy-Schwarz every sum fits 32 bits.
struct Int16Blocks : Int16, InBlocks<Int16Blocks> {
    static constexpr Index BLOCK = 128, HEAD = 1;  // The head is the step.
    using InBlocks::encode;

    template <class Value>
    static INLINED void encode_block(const Value* row, Index width, float* head) {
        Range even, odd;  // Or each addition would wait for the last.
        for_vectors(width, [&](Index i, Index n) INLINED {
            even.take(load(row + i, n));
            std::swap(even, odd);
        });
        const Range all{splat(sum_of(even.squares + odd.squares)),
                        splat(across_lanes(larger(even.most, odd.most), larger))};
        const Floats step = all.step(), inverse = 1 / step;
        *head = step[0];
        for_vectors(width, [&](Index i, Index n)
                               INLINED { store_shorts(head + HEAD + i / 2, rounded(load(row + i, n) * inverse)); });
    }

    static void encode_columns(float* head, Index depth) {
        const Matrix values{head + HEAD * PANEL, PANEL};
        Range ranges[VECTORS];
        Floats inverses[VECTORS];
        for (Index k = 0; k < depth; k++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) ranges[v].take(load(values[k] + v * LANES));
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            store(head + v * LANES, ranges[v].step());
            inverses[v] = 1 / load(head + v * LANES);
        }
        for (Index k = 0; k < depth; k += 2) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const Floats even = load(values[k] + v * LANES);
                const Floats odd = k + 1 < depth ? load(values[k + 1] + v * LANES) : Floats{};
                store(values[k / 2] + v * LANES, pairs(even * inverses[v], odd * inverses[v]));
            }
        }
    }

    template <class Row, class Columns>
    static INLINED Floats restored(Ints sums, Row row_head, Columns column_heads, Floats total) {
        return multiply_add(as_floats(sums) * column_heads(0), row_head(0), total);
    }

  private:
    // That of the values in each lane.
    struct Range {
        Floats squares{}, most{};

        INLINED void take(Floats x) { squares = multiply_add(x, x, squares), most = larger(most, absolute(x)); }

        // The floor stands for squares that are too small for fp32. A NaN or an infinity leads to NaN.
        INLINED Floats step() const { return larger(most * (1.f / 32760), root_of(squares + 1e-34f) * (1.f / 46000)); }
    };
};
#else
using Int16Blocks = Fp32;  // NEON multiplies 16 bits no faster than 32.
#endif

// fp32 by Winograd's inner product, for processors that have adders beside their multiply-add units.
//
//   (a0 + b1)(b0 + a1) = a0 b0 + a1 b1 + (a0 a1 + b0 b1)
//   (a0 - b1)(b0 - a1) = a0 b0 + a1 b1 - (a0 a1 + b0 b1)
//
// So two additions and one multiply-add do the work of two multiply-adds. What is left over is a term of the row and
// one of the column, which are each summed once and taken off at the end. Of every three inputs two are paired, which
// keeps both kinds of unit equally busy. The two forms alternate, so that the terms cancel in a row with a large mean.
//
// It needs AVX-512's registers: with AVX2, whole models ran 5% slower on a Zen 3.
//
// A sum a + b loses the smaller one's bits. So every block is first scaled, by a power of two, to a length of about 1.
// A result is then off by about fp32's rounding of the product of the two lengths. An infinity gives NaN.
struct Winograd : Fp32, InBlocks<Winograd> {
    static constexpr Index BLOCK = 768, HEAD = 2;  // The head is the step and the term.
    static constexpr int ROWS = 5;                 // A pair needs more registers than one input does.
    static constexpr int TURN = 6;  // Inputs 0 and 1 pair by sums, and 3 and 4 by differences. A last few do not pair.
    using InBlocks::encode;

    // For an input that has no partner.
    static INLINED Sums add(Sums sums, const Ints* row, const Ints* panel) {
        add_product(sums, (Floats)*row, (Floats)*panel);
        return sums;
    }

    // Scaling costs a pass over each side, which a small product does not earn back.
    static bool pays(Index shortest_side) { return HAS_WINOGRAD && shortest_side >= 256; }

    template <class Value>
    static void encode_block(const Value* row, Index width, float* head) {
        const Floats step = step_for([&](Floats factors) { return splat(squares_of(row, width, factors)); });
        const Floats inverse = inverse_of(step);
        float* values = head + HEAD;
        for_vectors(width, [&](Index i, Index n) INLINED { store(values + i, load(row + i, n) * inverse); });

        static constexpr float SIGNS[] = {1, 0, 0, -1, 0, 0, 1, 0, 0, -1, 0, 0, 1, 0, 0, -1, 0, 0, 1, 0, 0, -1};
        Floats terms{}, others{};
        for_vectors(std::max(Index{0}, width / TURN * TURN - 1), [&](Index i, Index n) INLINED {
            const Floats products = load(values + i, n) * load(values + i + 1, n);
            terms = std::exchange(others, multiply_add(products, load(SIGNS + i % TURN), terms));
        });
        head[0] = step[0], head[1] = sum_of(terms + others);
    }

    static void encode_columns(float* heads, Index depth) {
        for (float* head = heads; head < heads + PANEL; head += LANES) {
            const Matrix values{head + HEAD * PANEL, PANEL};
            const Floats step = step_for([&](Floats factors) {
                Floats sums{}, others{};
                for (Index k = 0; k < depth; k++) {
                    const Floats x = load(values[k]) * factors;
                    sums = std::exchange(others, multiply_add(x, x, sums));
                }
                return sums + others;
            });
            const Floats inverse = inverse_of(step);
            for (Index k = 0; k < depth; k++) store(values[k], load(values[k]) * inverse);
            Floats terms{};
            for (Index k = 0; k + TURN <= depth; k += TURN) {
                terms += multiply_add(load(values[k]), load(values[k + 1]), -load(values[k + 3]) * load(values[k + 4]));
            }
            store(head, step), store(head + PANEL, terms);
        }
    }

    template <class Row, class Columns>
    static INLINED Floats restored(Floats sums, Row row_head, Columns column_heads, Floats total) {
        const Floats products = sums - (column_heads(1) + row_head(1));
        return multiply_add(products * column_heads(0), row_head(0), total);
    }

  private:
    template <class Value>
    static INLINED float squares_of(const Value* row, Index width, Floats factors) {
        Floats sums{}, others{};  // Or each addition would wait for the last.
        for_vectors(width, [&](Index i, Index n) INLINED {
            const Floats x = load(row + i, n) * factors;
            sums = std::exchange(others, multiply_add(x, x, sums));
        });
        return sum_of(sums + others);
    }

    // A power of two near each lane's length. It is zero for zeros, whose products so stay exactly zero.
    // squares(factors) sums the squares of a lane's values, each times that lane's factor.
    template <class Squares>
    static INLINED Floats step_for(Squares squares) {
        Floats sums = squares(splat(1));
        // Squares leave fp32's range long before the values do.
        const Floats factors = sums < 0x1p-80f ? splat(0x1p90f) : sums > 0x1p80f ? splat(0x1p-90f) : splat(1);
        if (sum_of(absolute(factors - 1)) > 0) sums = squares(factors);
        const Floats root = (Floats)((((Bits)sums >> 24 & 127) + 64) << 23);  // By halving the exponent.
        return sums == 0 ? Floats{} : smaller(splat(0x1p126f), larger(splat(0x1p-126f), root / factors));
    }

    static Floats inverse_of(Floats step) { return step == 0 ? step : 1 / step; }
};

template <class Format>
constexpr bool IS_WINOGRAD = std::is_same_v<Format, Winograd>;
