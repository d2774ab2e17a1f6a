// The kernels of one instruction set, as a library with a C interface. library.py declares the same functions.
//
// They trust their arguments, which their callers have checked. Those that return a bool say whether they had memory.
#include "attention_training.h"
#include "encoder.h"
#include "loss.h"
#include "product.h"
#include "quantize.h"

// Calls work(format, score_format) with the formats of the linear layers and of attention.
template <class Work>
static bool in_formats(Precision precision, Work work) {
    if (precision == FP32) work(Fp32{}, Fp32{});
    if (precision == BF16) work(Bf16{}, Bf16{});
    if (precision == INT8) work(Int8{}, Int8Scores{});
    return had_memory();
}

// The same for the formats of training.
template <class Work>
static bool in_float_format(Precision precision, Work work) {
    if (precision == FP32) work(Fp32{});
    if (precision == BF16) work(Bf16{});
    return had_memory();
}

template <class Work>
static bool for_rows(int threads, Index rows, Work work) {
    Team::run(threads, [&](Team& team) { team.share_rows(rows, work); });
    return had_memory();
}

// Inference.

EXPORTED bool has_vnni() { return HAS_VNNI; }

EXPORTED Index panel_bytes(const Linear& linear) {
    return round_up(linear.outputs, PANEL) * linear.stored_words() * sizeof(float);
}

EXPORTED bool pack(int threads, const Linear& linear, float* panels) {
    pack_weights(threads, linear.weight, linear.outputs, linear.stored_words(), panels);
    return had_memory();
}

EXPORTED bool project(int threads, const Linear& linear, const float* rows, Index count, float* out, bool gelu) {
    return in_formats(linear.precision, [&](auto format, auto) {
        run_linear<decltype(format)>(threads, linear, {rows, linear.inputs}, count, {out, linear.outputs}, gelu);
    });
}

EXPORTED void normalise_rows(const Norm& norm, float* rows, Index count, Index width) {
    for (float* row = rows; row < rows + count * width; row += width) normalise(norm, row, width, row);
}

EXPORTED bool encode(int threads, const Job& job) {
    return in_formats(job.layers[0].output.precision, [&](auto format, auto score_format) {
        run_encoder<decltype(format), decltype(score_format)>(threads, job);
    });
}

// Rounds `weight` [O, I] to `levels`, and writes `steps` [2, O]. Levels that are `portable` run on every build.
EXPORTED bool quantize(int threads, const float* weight, Index outputs, Index inputs, bool portable, int8_t* levels,
                       float* steps) {
    return for_rows(threads, outputs, [&](Index row) {
        const float* values = weight + row * inputs;
        const float step = portable || !HAS_VNNI ? portable_step(values, inputs) : finest_step(values, inputs);
        steps[row] = step;
        steps[outputs + row] = step * round_to_levels(values, inputs, step, levels + row * inputs);
    });
}

EXPORTED bool round_to_bf16(int threads, const float* weight, Index rows, Index width, Bfloat* out) {
    return for_rows(threads, rows, [&](Index row) { convert(weight + row * width, width, out + row * width); });
}

// Training.

EXPORTED bool multiply(int threads, Precision precision, const Product& job) {
    return in_float_format(precision, [&](auto format) {
        const Multiplier<decltype(format)> multiplier(threads, job);
        Team::run(threads, [&](Team& team) { multiplier.run(team); });
    });
}

// `views` are those of the forward pass, and for the backward pass their gradients' too.
EXPORTED bool attend(int threads, Precision precision, const Sequences& sequences, Index heads, Index width,
                     const AttentionViews* views, bool backward, double probability, uint64_t seed, Softmax* softmax) {
    const HeadJob all{views[0], views[backward], sequences.starts[sequences.count], {probability, seed}, softmax};
    return in_float_format(precision, [&](auto format) {
        if (backward) return for_each_head<HeadBackward<decltype(format)>>(threads, sequences, heads, width, all);
        for_each_head<HeadForward<decltype(format)>>(threads, sequences, heads, width, all);
    });
}

EXPORTED bool drop(int threads, double probability, uint64_t seed, Index rows, Index width, const float* from,
                   float* to) {
    const Dropout masks(probability, seed);
    return for_rows(threads, rows,
                    [&](Index row) { masks.row(row).apply(from + row * width, width, to + row * width); });
}

EXPORTED bool add_and_norm(int threads, const AddAndNorm& job, const View& update, const float* residual, float* out) {
    Team::run(threads, [&](Team& team) { job.forward(team, update, residual, out); });
    return had_memory();
}

EXPORTED bool add_and_norm_backward(int threads, const AddAndNorm& job, const float* grad, const View& update_grad,
                                    float* sum_grad, Index parts, float* shares) {
    Team::run(threads, [&](Team& team) { job.backward(team, grad, update_grad, sum_grad, parts, shares); });
    return had_memory();
}

EXPORTED bool cross_entropy(int threads, const View& logits, Index rows, Index width, const Index* targets,
                            float* losses) {
    const Scratch room(threads, width);
    Team::run(threads, [&](Team& team) {
        team.share(rows, [&](Index row) {
            logits.typed([&](auto all) { losses[row] = row_loss(all[row], width, targets[row], room[team.rank]); });
        });
    });
    return had_memory();
}
