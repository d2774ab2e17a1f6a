// The whole encoder in one parallel region, over chunks of whole sequences. So activations stay in the cache, and
// scratch memory does not grow with the batch.
#pragma once
#include "attention.h"
#include "linear.h"
#include "norm.h"

constexpr Index CHUNK_ROWS = 512;

struct Layer {
    Linear projections[3];  // Query, key and value, or the three as the first.
    Linear attention_output;
    Norm attention_norm;
    Linear intermediate, output;
    Norm output_norm;
};

template <class Value>
struct Span {
    const Value* data;
    Index count;

    const Value* begin() const { return data; }
    const Value* end() const { return data + count; }
    const Value& operator[](Index index) const { return data[index]; }
    const Value& back() const { return data[count - 1]; }
};

struct Job {
    Span<Layer> layers;
    Index heads;
    Sequences sequences;
    const float* hidden;  // [T, D]
    Span<Index> read;     // The rows to return, ascending.
    float* out;           // [read, D]
    float* halfway;       // [read, D]: what the last feed-forward network reads. May be null.
};

// Runs one chunk at a time. `Format` is that of the linear layers, and `ScoreFormat` that of attention.
template <class Format, class ScoreFormat>
class Encoder {
  public:
    Encoder(const Job& job, int threads, Index most_rows, Index width, Index widest)
        : job(job),
          width(width),
          hidden(most_rows, width),
          context(most_rows, width),
          wide(most_rows, std::max(3 * width, widest)),
          packer(threads, widest),
          operand(most_rows, widest, threads),
          attention(threads, job.sequences.longest(), job.heads, width / job.heads) {}

    void run(Team& team, Sequences chunk) {
        const Index first = chunk.starts[0], end = chunk.starts[chunk.count];
        const Index first_read = reads_before(first), reads = reads_before(end) - first_read;
        if (!reads) return;
        Index rows = end - first;
        team.share_rows(rows, [&](Index row) {
            std::copy_n(job.hidden + (first + row) * width, width, hidden[row]);
            operand.encode(team, hidden.matrix(), row, job.layers[0].projections[0]);
        });
        for (const Layer& layer : job.layers) {
            const bool is_last = &layer == &job.layers.back();
            attend(team, layer, chunk, rows);
            if (is_last && reads < rows) {
                team.share(1, [&](Index) { keep_rows(job.read.data + first_read, reads, first); });
                rows = reads;
            }
            operand.encode_all(team, context.matrix(), rows, layer.attention_output);
            project(team, layer.attention_output, context, rows, hidden.matrix(), ADD);
            normalise_for(team, layer.attention_norm, rows, layer.intermediate);
            if (is_last && job.halfway) {
                team.share_rows(rows, [&](Index row) {
                    std::copy_n(hidden[row], width, job.halfway + (first_read + row) * width);
                });
            }

            project(team, layer.intermediate, hidden, rows, wide.matrix(), WRITE_GELU<Format>);
            operand.encode_all(team, wide.matrix(), rows, layer.output);
            project(team, layer.output, wide, rows, hidden.matrix(), ADD);
            if (!is_last) normalise_for(team, layer.output_norm, rows, (&layer + 1)->projections[0]);
        }
        team.share_rows(rows, [&](Index row) {
            normalise(job.layers.back().output_norm, hidden[row], width, job.out + (first_read + row) * width);
        });
    }

  private:
    const Job& job;
    Index width;
    Scratch hidden, context, wide;  // `wide` holds queries, keys and values, and then the feed-forward's rows.
    Packer<Format> packer;
    Operand<Format> operand;
    Attention<ScoreFormat> attention;

    Index reads_before(Index row) const {
        return std::lower_bound(job.read.begin(), job.read.end(), row) - job.read.begin();
    }

    template <class Finish>
    void project(Team& team, const Linear& linear, const Scratch& in, Index rows, Matrix out, Finish finish) {
        apply(team, linear, in.matrix(), rows, operand, packer, out, finish);
    }

    void attend(Team& team, const Layer& layer, Sequences chunk, Index rows) {
        Matrix all = wide.matrix(), next = all;
        for (const Linear* linear = layer.projections; next.data < all.data + 3 * width; linear++) {
            project(team, *linear, hidden, rows, next, WRITE);
            next = next.from(0, linear->outputs);
        }
        attention.attend(team, chunk, {all, all.from(0, width), all.from(0, 2 * width)}, context.matrix());
    }

    // Encodes each row for the next product while it is in L1.
    void normalise_for(Team& team, const Norm& norm, Index rows, const Linear& reader) {
        team.share_rows(rows, [&](Index row) {
            normalise(norm, hidden[row], width, hidden[row]);
            operand.encode(team, hidden.matrix(), row, reader);
        });
    }

    void keep_rows(const Index* kept, Index count, Index first) {
        for (Index row = 0; row < count; row++) {
            for (const Scratch* rows : {&hidden, &context}) {
                std::memmove((*rows)[row], (*rows)[kept[row] - first], width * sizeof(float));
            }
        }
    }
};

// Of about equal size, since a small last one would read all the weights for a few rows.
inline std::vector<Sequences> chunks_of(Sequences all) {
    const Index total = all.starts[all.count], size = parts_of(total, std::max(Index{1}, total / CHUNK_ROWS));
    std::vector<Sequences> chunks;
    for (Index first = 0, end = 1; end <= all.count; end++) {
        if (end == all.count || all.starts[end] / size > all.starts[first] / size) {
            chunks.push_back({all.starts + first, end - first});
            first = end;
        }
    }
    return chunks;
}

template <class Format, class ScoreFormat>
void run_encoder(int threads, const Job& job) {
    const std::vector<Sequences> chunks = chunks_of(job.sequences);
    Index most_rows = 0, width = job.layers[0].output.outputs, widest = width;
    for (Sequences chunk : chunks) most_rows = std::max(most_rows, chunk.starts[chunk.count] - chunk.starts[0]);
    for (const Layer& layer : job.layers) widest = std::max(widest, layer.intermediate.outputs);

    // Many threads would wait for each other at every step, so each takes whole chunks if there are enough.
    const bool apart = threads >= 4 && Index(chunks.size()) >= 2 * threads;
    std::vector<Encoder<Format, ScoreFormat>> encoders;
    for (int i = 0; i < (apart ? threads : 1); i++) {
        encoders.emplace_back(job, apart ? 1 : threads, most_rows, width, widest);
    }
    Team::run(threads, [&](Team& team) {
        if (!apart) {
            for (Sequences chunk : chunks) encoders[0].run(team, chunk);
            return;
        }
        team.share(chunks.size(),
                   [&](Index chunk) { Team::alone([&](Team& one) { encoders[team.rank].run(one, chunks[chunk]); }); });
    });
}
