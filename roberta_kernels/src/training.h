// What Python calls for training. Tensors arrive as addresses, so that one build serves every release of torch.
// Only training_operators.py calls this, and it checks every argument first.
#pragma once
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention_training.h"
#include "loss.h"
#include "norm.h"
#include "product.h"

namespace {

using Address = uintptr_t;
using ViewFields = std::tuple<Address, long, bool>;
using DropoutFields = std::tuple<double, uint64_t>;
using NormFields = std::tuple<Address, Address, float>;

float* floats(Address address) { return reinterpret_cast<float*>(address); }

View view(ViewFields fields) { return {floats(std::get<0>(fields)), std::get<1>(fields), std::get<2>(fields)}; }

Dropout dropout(DropoutFields fields) { return std::make_from_tuple<Dropout>(fields); }

Norm norm(NormFields fields) {
    auto [weight, bias, epsilon] = fields;
    return {floats(weight), floats(bias), epsilon};
}

template <class Work>
void in_float_format(int precision, Work work) {
    if (precision == FP32) work(Fp32{});
    if (precision == BF16) work(Bf16{});
}

void multiply_views(int threads, int precision, ViewFields left, ViewFields right, ViewFields out, bool left_transposed,
                    bool right_transposed, long rows, long columns, long depth, Address bias, float scale, bool adding,
                    bool gelu, Address slopes, Address left_sums) {
    const Product job{view(left),
                      view(right),
                      view(out),
                      left_transposed,
                      right_transposed,
                      rows,
                      columns,
                      depth,
                      floats(bias),
                      scale,
                      adding,
                      gelu,
                      view({slopes, std::get<1>(out), std::get<2>(out)}),
                      floats(left_sums)};
    in_float_format(precision, [&](auto format) {
        const Multiplier<decltype(format)> multiplier(threads, job);
        Team::run(threads, [&](Team& team) { multiplier.run(team); });
    });
}

// `views` are the query, key, value and context, and for the backward pass their gradients too.
void attend(int threads, int precision, const std::vector<long>& starts, long heads, long width,
            const std::vector<ViewFields>& views, DropoutFields drops, Address softmax) {
    const Sequences sequences{starts.data(), long(starts.size()) - 1};
    auto four = [&](long i) {
        return AttentionViews{view(views[i]), view(views[i + 1]), view(views[i + 2]), view(views[i + 3])};
    };
    const HeadJob all{four(0), four(views.size() - 4), starts.back(), dropout(drops),
                      reinterpret_cast<Softmax*>(softmax)};
    in_float_format(precision, [&](auto format) {
        if (views.size() == 4)
            return for_each_head<HeadForward<decltype(format)>>(threads, sequences, heads, width, all);
        for_each_head<HeadBackward<decltype(format)>>(threads, sequences, heads, width, all);
    });
}

void drop(int threads, DropoutFields drops, long rows, long width, Address from, Address to) {
    const Dropout masks = dropout(drops);
    Team::run(threads, [&](Team& team) {
        team.share_rows(
            rows, [&](long row) { masks.row(row).apply(floats(from) + row * width, width, floats(to) + row * width); });
    });
}

using AddAndNormFields = std::tuple<NormFields, DropoutFields, long, long, Address, Address>;

AddAndNorm add_and_norm_job(AddAndNormFields fields) {
    auto [weights, drops, rows, width, sum, moments] = fields;
    return {norm(weights), dropout(drops), rows, width, floats(sum), reinterpret_cast<Moments*>(moments)};
}

void add_and_norm(int threads, AddAndNormFields fields, ViewFields update, Address residual, Address out) {
    const AddAndNorm job = add_and_norm_job(fields);
    Team::run(threads, [&](Team& team) { job.forward(team, view(update), floats(residual), floats(out)); });
}

void add_and_norm_backward(int threads, AddAndNormFields fields, Address grad, ViewFields update_grad, Address sum_grad,
                           long parts, Address shares) {
    const AddAndNorm job = add_and_norm_job(fields);
    Team::run(threads, [&](Team& team) {
        job.backward(team, floats(grad), view(update_grad), floats(sum_grad), parts, floats(shares));
    });
}

void cross_entropies(int threads, ViewFields logits, long width, const std::vector<long>& targets, Address losses) {
    const Scratch room(threads, width);
    Team::run(threads, [&](Team& team) {
        team.share(targets.size(), [&](long row) {
            view(logits).typed(
                [&](auto all) { floats(losses)[row] = cross_entropy(all[row], width, targets[row], room[team.rank]); });
        });
    });
}

void add_training(nanobind::module_& module) {
    const nanobind::call_guard<nanobind::gil_scoped_release> unlocked;
    module.def("multiply", multiply_views, unlocked);
    module.def("attend", attend, unlocked);
    module.def("drop", drop, unlocked);
    module.def("add_and_norm", add_and_norm, unlocked);
    module.def("add_and_norm_backward", add_and_norm_backward, unlocked);
    module.def("cross_entropy", cross_entropies, unlocked);
}

}  // namespace
