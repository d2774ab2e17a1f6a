// Attention with dropout, and its gradients. Two numbers are kept for each row of scores, and the backward pass
// computes the scores again, a panel of keys at a time.
#pragma once
#include "attention.h"

// Each is [T, heads * width]. In the backward pass they hold gradients.
struct AttentionViews {
    View query, key, value, context;

    AttentionViews from(Index row, Index column) const {
        return {query.from(row, column), key.from(row, column), value.from(row, column), context.from(row, column)};
    }
};

// One head of one sequence.
struct HeadJob {
    AttentionViews in, grads;
    Index length;
    Dropout dropout;
    Softmax* softmax;
};

template <class Format>
class HeadForward {
  public:
    HeadForward(Index longest, Index width)
        : width(width), query(longest, width), key(longest, width), value(longest, width), head(longest, width) {}

    void run(const HeadJob& job) {
        job.in.query.read(job.length, width, query.matrix());
        job.in.key.read(job.length, width, key.matrix());
        job.in.value.read(job.length, width, value.matrix());
        const Matrix context = key.matrix();  // The keys are panels by the time that it is written.
        head.attend({query.matrix(), key.matrix(), value.matrix()}, job.length, context, job.dropout, job.softmax);
        job.in.context.write(job.length, width, context);
    }

  private:
    Index width;
    Scratch query, key, value;
    Head<Format> head;
};

// The queries, or the context's gradient: as rows for the scores, and transposed for the keys' or values' gradient.
template <class Format>
struct BothWays {
    Scratch rows, columns;

    BothWays(Index longest, Index width)
        : rows(longest, round_up(width, LANES)), columns(width, round_up(longest, LANES)) {}

    void take(ConstMatrix from, Index length, Index width) {
        for (Index r = 0; r < length; r++) Format::encode(from[r], width, rows[r]);
        transpose(from, length, width, columns.matrix(), round_up(length, LANES));
        for (Index r = 0; r < width && !IS_FP32<Format>; r++) Format::encode(columns[r], length, columns[r]);
    }
};

template <class Format>
class HeadBackward {
  public:
    HeadBackward(Index longest, Index width)
        : width(width),
          scale(1 / std::sqrt(float(width))),
          queries(longest, width),
          grads(longest, width),
          keys(PANEL, width),
          values(PANEL, width),
          keys_across(width, PANEL),
          floats(longest, round_up(width, PANEL)),
          few(PANEL, round_up(width, LANES)),
          transposed(width, PANEL),
          panels(2, longest * PANEL),
          row_means(longest) {}

    void run(const HeadJob& job) {
        const Index length = job.length;
        job.in.query.read(length, width, floats.matrix());
        queries.take(floats.matrix(), length, width);
        job.grads.context.read(length, width, floats.matrix());
        grads.take(floats.matrix(), length, width);
        for (Index r = 0; r < length; r++) {
            // The softmax's gradient subtracts each row's weighted mean, which equals this product.
            job.in.context.from(r).read(1, width, few.matrix());
            row_means[r] = dot(floats[r], few[0], width);
        }
        for (Index first = 0; first < length; first += PANEL) {
            const Index count = std::min<Index>(PANEL, length - first);
            job.in.key.from(first).read(count, width, few.matrix());
            keys.take_rows(few.matrix(), count, width);
            keys_across.take_columns(few.matrix(), width, count);
            job.in.value.from(first).read(count, width, few.matrix());
            values.take_rows(few.matrix(), count, width);
            for (Index row = 0; row < length; row += QUERIES) pass_queries(job, row, first, count);
            sum_over_queries(grads, panels[WEIGHTS], length, count, job.grads.value.from(first));
            sum_over_queries(queries, panels[SCORE_GRADS], length, count, job.grads.key.from(first));
        }
        job.grads.query.write(length, width, floats.matrix());
    }

  private:
    enum { WEIGHTS, SCORE_GRADS };
    Index width;
    float scale;
    BothWays<Format> queries, grads;
    Panels<Format> keys, values, keys_across;
    Scratch floats, few, transposed, panels;  // `floats` ends up with the queries' gradient.
    Buffer<float> row_means;

    // Some queries against the keys from `first_key` on. Fills their part of both panels.
    void pass_queries(const HeadJob& job, Index first, Index first_key, Index key_count) {
        const Index count = std::min(QUERIES, job.length - first);
        alignas(64) float tiles[2][QUERIES][PANEL];
        const Matrix weights{tiles[WEIGHTS][0], PANEL}, score_grads{tiles[SCORE_GRADS][0], PANEL};
        keys.multiply_into(weights, queries.rows.matrix().from(first), count);
        values.multiply_into(score_grads, grads.rows.matrix().from(first), count);
        const float factor = LOG2_E / std::sqrt(float(width)), scale = this->scale;
        for (Index r = 0; r < count; r++) {
            const Softmax softmax = job.softmax[first + r];
            const Dropout::Row mask = job.dropout.row(first + r);
            const float mean = row_means[first + r];
            for_vectors(key_count, [&](Index i, Index) INLINED {
                const Floats weight =
                    power_of_two((load(weights[r] + i) - softmax.peak) * factor) * softmax.inverse_sum;
                const Floats kept = mask.at(first_key + i);
                store(weights[r] + i, weight * kept);
                store(score_grads[r] + i, weight * scale * (load(score_grads[r] + i) * kept - mean));
            });
        }
        for (int which : {WEIGHTS, SCORE_GRADS}) {
            float* part = panels[which] + first / Format::PER_WORD * PANEL;
            pack_columns<Format>(Matrix{tiles[which][0], PANEL}, key_count, count, part);
        }
        for (Index r = 0; r < count && !IS_FP32<Format>; r++) Format::encode(score_grads[r], key_count, score_grads[r]);
        keys_across.multiply_into(floats.matrix().from(first), score_grads, count, first_key > 0);
    }

    void sum_over_queries(const BothWays<Format>& left, const float* panel, Index length, Index count, View out) {
        multiply<Format>(left.columns.matrix(), width, panel, words_for<Format>(length), transposed.matrix());
        transpose(transposed.matrix(), width, count, few.matrix(), round_up(width, LANES));
        out.write(count, width, few.matrix());
    }
};

// `softmax` is [heads][T], and dropout numbers its rows alike.
template <class Room>
void for_each_head(int threads, Sequences sequences, Index heads, Index width, const HeadJob& all) {
    std::vector<Room> rooms;
    for (int thread = 0; thread < threads; thread++) rooms.emplace_back(sequences.longest(), width);
    Team::run(threads, [&](Team& team) {
        team.share(sequences.count * heads, [&](Index item) {
            const Index sequence = item / heads, head = item % heads, row = sequences.starts[sequence];
            const Index number = head * all.length + row;
            rooms[team.rank].run({all.in.from(row, head * width), all.grads.from(row, head * width),
                                  sequences.length(sequence), all.dropout.from(number), all.softmax + number});
        });
    });
}
