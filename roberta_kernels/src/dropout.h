// Dropout whose mask is a hash of the seed, the row and the column. So no mask is stored, and threads cannot change it.
#pragma once
#include "vectors.h"

class Dropout {
  public:
    struct Row {
        unsigned first_key, second_key, threshold;
        float scale;

        // What the vector at `column` is multiplied by: zero or `scale`. The hash is Wellons's lowbias32, with keys.
        INLINED Floats at(Index column) const {
            if (!threshold) return splat(scale);
            Bits x = (Bits)lane_numbers() + (unsigned(column) + first_key);
            x = (x ^ x >> 16) * 0x7feb352d + second_key;
            x = (x ^ x >> 15) * 0x846ca68b;
            return x >= threshold ? splat(scale) : Floats{};
        }

        template <class From, class To>
        void apply(const From* from, Index width, To* to) const {
            const Row mask = *this;  // A copy, which the stores cannot change.
            for_vectors(width, [&](Index i, Index n) INLINED { store(to + i, load(from + i, n) * mask.at(i), n); });
        }
    };

    Dropout(double probability = 0, uint64_t seed = 0)
        : seed(seed),
          threshold(unsigned(probability * UINT32_MAX)),
          scale(probability < 1 ? float(1 / (1 - probability)) : 0) {}

    bool drops() const { return threshold; }

    // The same masks, numbered from `row` on.
    Dropout from(Index row) const {
        Dropout later = *this;
        later.seed += uint64_t(row) * 0x9e3779b97f4a7c15;
        return later;
    }

    // The keys come from SplitMix64.
    Row row(Index number) const {
        uint64_t x = from(number).seed;
        x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
        x = (x ^ x >> 27) * 0x94d049bb133111eb;
        x ^= x >> 31;
        return {unsigned(x), unsigned(x >> 32), threshold, scale};
    }

  private:
    uint64_t seed;
    unsigned threshold;
    float scale;
};
