// The kernels of one instruction set, as a library with a C interface. library.py declares the same functions.
//
// They trust their arguments, which their callers have checked. Those that return a bool say whether they had memory.
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "attention_training.h"
#include "encoder.h"
#include "loss.h"
#include "product.h"
#include "quantize.h"

// Calls work(format, score_format) with the formats of a linear layer and of the attention beside it.
template <class Work>
static bool in_formats(const Linear& linear, Work work) {
    if constexpr (HAS_WINOGRAD) {
        if (linear.is_by_winograd()) work(Winograd{}, Fp32{});
    }
    if (linear.precision == FP32 && !linear.is_by_winograd()) work(Fp32{}, Fp32{});
    if (linear.precision == BF16) work(OnAmxIfThere<Bf16>{}, Bf16{});
    if (linear.precision == INT8) work(OnAmxIfThere<Int8>{}, IntegerScores{});
    if (linear.precision == INT16) work(Int16Blocks{}, IntegerScores{});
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

// Linux lets a process use AMX only once it has asked.
EXPORTED bool may_run() {
#if defined(__AMX_TILE__) && defined(__linux__)
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return true;
#endif
}

// Inference.

EXPORTED bool has_vnni() { return HAS_VNNI; }

EXPORTED Index panel_bytes(const Linear& linear) {
    Index words = 0;
    in_formats(linear, [&](auto format, auto) { words = linear.stored_words<decltype(format)>(true); });
    return round_up(linear.outputs, PANEL) * words * sizeof(float);
}

EXPORTED bool pack(int threads, const Linear& linear, float* panels) {
    return in_formats(linear, [&](auto format, auto) { pack_weights<decltype(format)>(threads, linear, panels); });
}

EXPORTED bool project(int threads, const Linear& linear, const float* rows, Index count, float* out, bool gelu) {
    return in_formats(linear, [&](auto format, auto) {
        run_linear<decltype(format)>(threads, linear, {rows, linear.inputs}, count, {out, linear.outputs}, gelu);
    });
}

EXPORTED void normalise_rows(const Norm& norm, float* rows, Index count, Index width) {
    for (float* row = rows; row < rows + count * width; row += width) normalise(norm, row, width, row);
}

EXPORTED bool encode(int threads, const Job& job) {
    // No linear layer's shorter side is longer than this square one's. So if any is by Winograd, this one is.
    return in_formats(job.layers[0].attention_output, [&](auto format, auto score_format) {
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
    auto multiply_in = [&](auto format) {
        const Multiplier<decltype(format)> multiplier(threads, job);
        Team::run(threads, [&](Team& team) { multiplier.run(team); });
    };
    if constexpr (HAS_WINOGRAD) {
        // Unless they are transposed, the rows are tokens, whose results must not depend on how many there are.
        const Index shortest_side = std::min({job.left_transposed ? job.rows : job.depth, job.columns, job.depth});
        if (precision == FP32 && Winograd::pays(shortest_side)) return multiply_in(Winograd{}), had_memory();
    }
    if (precision == INT16) multiply_in(Int16Blocks{});
    return in_float_format(precision, multiply_in);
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
