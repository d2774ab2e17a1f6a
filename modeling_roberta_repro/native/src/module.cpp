// The kernels of one instruction set, as a Python module. Only operators.py calls it, and checks every argument first.
//
// Tensors arrive as addresses, so that one build serves every release of torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "encoder.h"

namespace nb = nanobind;

namespace {

enum Precision { FP32, BF16, INT8 };

using Address = uintptr_t;
using MatrixFields = std::tuple<Address, long>;
using LinearFields = std::tuple<Address, Address, Address, Address, long, long, bool>;
using NormFields = std::tuple<Address, Address, float>;
using LayerFields =
    std::tuple<std::vector<LinearFields>, LinearFields, NormFields, LinearFields, LinearFields, NormFields>;

float* floats(Address address) { return reinterpret_cast<float*>(address); }

Matrix matrix(MatrixFields fields) { return {floats(std::get<0>(fields)), std::get<1>(fields)}; }

Norm norm(NormFields fields) {
    auto [weight, bias, epsilon] = fields;
    return {floats(weight), floats(bias), epsilon};
}

Linear linear(LinearFields fields, int precision) {
    auto [weight, bias, steps, evening, outputs, inputs, packed] = fields;
    const bool widened = precision == BF16 && IS_FP32<Bf16>;
    return {floats(weight), floats(bias), floats(steps), floats(evening), outputs, inputs, packed, widened};
}

// Calls work(format, score_format) with the formats of the linear layers and of attention.
template <class Work>
void in_formats(int precision, Work work) {
    if (precision == FP32) work(Fp32{}, Fp32{});
    if (precision == BF16) work(Bf16{}, Bf16{});
    if (precision == INT8) work(Int8{}, Int16{});
}

void pack(int threads, Address rows, long count, long depth, Address panels) {
    pack_weights(threads, floats(rows), count, depth, floats(panels));
}

void project(int threads, int precision, LinearFields weights, MatrixFields rows, long count, MatrixFields out,
             bool gelu) {
    in_formats(precision, [&](auto format, auto) {
        run_linear<decltype(format)>(threads, linear(weights, precision), matrix(rows), count, matrix(out), gelu);
    });
}

void attend(int threads, int precision, const std::vector<long>& starts, long heads, long width, MatrixFields query,
            MatrixFields key, MatrixFields value, MatrixFields context) {
    const Sequences sequences{starts.data(), long(starts.size()) - 1};
    in_formats(precision, [&](auto, auto format) {
        Attention<decltype(format)> attention(threads, sequences.longest(), heads, width);
        Team::run(threads, [&](Team& team) {
            attention.attend(team, sequences, {matrix(query), matrix(key), matrix(value)}, matrix(context));
        });
    });
}

void encode(int threads, int precision, const std::vector<LayerFields>& layers, long heads,
            const std::vector<long>& starts, Address hidden, std::vector<long> read, Address out) {
    Job job{{}, heads, {starts.data(), long(starts.size()) - 1}, floats(hidden), std::move(read), floats(out)};
    for (const auto& [projections, attention_output, attention_norm, intermediate, output, output_norm] : layers) {
        job.layers.push_back({{},
                              linear(attention_output, precision),
                              norm(attention_norm),
                              linear(intermediate, precision),
                              linear(output, precision),
                              norm(output_norm)});
        for (const LinearFields& each : projections) job.layers.back().projections.push_back(linear(each, precision));
    }
    in_formats(precision, [&](auto format, auto score_format) {
        run_encoder<decltype(format), decltype(score_format)>(threads, job);
    });
}

}  // namespace

NB_MODULE(MODULE_NAME, module) {
    const nb::call_guard<nb::gil_scoped_release> unlocked;
    module.attr("PANEL") = PANEL;
    module.attr("HAS_VNNI") = bool(HAS_VNNI);
    module.def("pack", pack, unlocked);
    module.def("project", project, unlocked);
    module.def("attend", attend, unlocked);
    module.def("encode", encode, unlocked);
    module.def("end_threads", [] { omp_pause_resource_all(omp_pause_soft); });
}
