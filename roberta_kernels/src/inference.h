// What Python calls for inference. It takes arrays, NumPy's or any library's, and checks every shape itself.
//
// Shapes: T = rows, I = input width, O = output width, D = hidden size.
#pragma once
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <numeric>

#include "encoder.h"
#include "quantize.h"

namespace nb = nanobind;

// A process may load several builds, whose classes must then have different names.
namespace BUILD_NAME {

// One that Python gave as None is not valid, and its data is null.
template <int N, class Value>
using Array = nb::ndarray<Value, nb::ndim<N>, nb::c_contig, nb::device::cpu>;
template <int N>
using Input = Array<N, const float>;
template <int N>
using Output = Array<N, float>;

inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);  // A ValueError in Python.
}

template <class Any, class... Sizes>
bool has_shape(const Any& array, Sizes... sizes) {
    size_t axis = 0;
    return array.is_valid() && ((long(array.shape(axis++)) == long(sizes)) && ...);
}

// Calls work(format, score_format) with the formats of the linear layers and of attention.
template <class Work>
void in_formats(Precision precision, Work work) {
    if (precision == FP32) work(Fp32{}, Fp32{});
    if (precision == BF16) work(Bf16{}, Bf16{});
    if (precision == INT8) work(Int8{}, Int8Scores{});
}

// A linear layer, which keeps its arrays alive. Copies share them.
class CheckedLinear {
  public:
    Precision precision;
    Linear linear;

    // `weight` [O, I] is in fp32, in int8, or in bf16, which NumPy holds as uint16. linear.h describes the rest.
    CheckedLinear(Array<2, nb::ro> weight, Input<1> bias, Input<2> steps, Input<2> smoothing)
        : precision(precision_of(weight.dtype())), weight(weight), bias(bias), steps(steps), smoothing(smoothing) {
        const long outputs = weight.shape(0), inputs = weight.shape(1);
        require(outputs > 0 && inputs > 0 && inputs <= MOST_INPUTS && inputs % INPUT_MULTIPLE == 0,
                "The kernels cannot take a weight of this shape.");
        require(!bias.is_valid() || has_shape(bias, outputs), "The bias does not fit the weight.");
        require(precision == INT8 ? has_shape(steps, 2, outputs) : !steps.is_valid(),
                "The steps do not fit the weight.");
        require(!smoothing.is_valid() || (precision == INT8 && has_shape(smoothing, 2, inputs)),
                "The smoothing does not fit the weight.");
        const bool widened = precision == BF16 && IS_FP32<Bf16>;
        linear = {static_cast<const float*>(weight.data()),
                  bias.data(),
                  steps.data(),
                  smoothing.data(),
                  outputs,
                  inputs,
                  false,
                  widened};
    }

    // The same layer, with a copy of the weight in panels.
    CheckedLinear packed(int threads) const {
        CheckedLinear copy = *this;
        if (linear.packed) return copy;
        const long depth = linear.inputs * weight.itemsize() / sizeof(float);
        copy.panels = on_huge_pages(round_up(linear.outputs, PANEL) * depth * sizeof(float));
        copy.weight = {}, copy.linear.weight = copy.panels.get(), copy.linear.packed = true;
        nb::gil_scoped_release unlocked;
        pack_weights(threads, linear.weight, linear.outputs, depth, copy.panels.get());
        return copy;
    }

    void apply(int threads, Input<2> rows, Output<2> out, bool gelu) const {
        const long count = rows.shape(0);
        require(has_shape(rows, count, linear.inputs) && has_shape(out, count, linear.outputs),
                "The rows do not fit the linear layer.");
        nb::gil_scoped_release unlocked;
        in_formats(precision, [&](auto format, auto) {
            run_linear<decltype(format)>(threads, linear, {rows.data(), linear.inputs}, count,
                                         {out.data(), linear.outputs}, gelu);
        });
    }

  private:
    Array<2, nb::ro> weight;
    Input<1> bias;
    Input<2> steps, smoothing;
    std::shared_ptr<float> panels;

    static Precision precision_of(nb::dlpack::dtype type) {
        const nb::dlpack::dtype bfloat{uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};
        if (type == bfloat || type == nb::dtype<uint16_t>()) return BF16;
        require(type == nb::dtype<float>() || type == nb::dtype<int8_t>(), "A weight must be in fp32, bf16 or int8.");
        return type == nb::dtype<float>() ? FP32 : INT8;
    }

    // One short text reads all the weights once, and on small pages it waits for their addresses too.
    static std::shared_ptr<float> on_huge_pages(size_t bytes) {
        void* memory = nullptr;
        constexpr size_t HUGE_PAGE = 2 << 20;
        if (posix_memalign(&memory, bytes < HUGE_PAGE ? 64 : HUGE_PAGE, bytes)) throw std::bad_alloc();
        if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
        return {static_cast<float*>(memory), std::free};
    }
};

struct CheckedNorm {
    Input<1> weight, bias;
    Norm norm;

    CheckedNorm(Input<1> weight, Input<1> bias, float epsilon)
        : weight(weight), bias(bias), norm{weight.data(), bias.data(), epsilon} {
        require(width() > 0 && has_shape(bias, width()), "The norm's bias does not fit its weight.");
    }

    long width() const { return weight.shape(0); }

    void apply_in_place(Output<2> rows) const {
        require(long(rows.shape(1)) == width(), "The rows do not fit the norm.");
        for (float* row = rows.data(); row < rows.data() + rows.size(); row += width()) {
            normalise(norm, row, width(), row);
        }
    }
};

struct CheckedLayer {
    long heads;
    std::vector<CheckedLinear> projections;  // Query, key and value, or the three as one.
    CheckedLinear attention_output;
    CheckedNorm attention_norm;
    CheckedLinear intermediate, output;
    CheckedNorm output_norm;

    CheckedLayer packed(int threads) const {
        CheckedLayer copy = *this;
        for (CheckedLinear& each : copy.projections) each = each.packed(threads);
        for (CheckedLinear* each : {&copy.attention_output, &copy.intermediate, &copy.output}) {
            *each = each->packed(threads);
        }
        return copy;
    }

    // Refuses a layer whose parts do not fit each other, or the first layer of its encoder.
    Layer checked(const CheckedLayer& first, long width) const {
        auto of_shape = [&](const CheckedLinear& each, long outputs, long inputs) {
            require(each.precision == first.output.precision && each.linear.outputs == outputs &&
                        each.linear.inputs == inputs,
                    "The linear layers do not fit each other.");
            return each.linear;
        };
        const long parts = projections.size(), inner = intermediate.linear.outputs;
        require(heads == first.heads && heads > 0 && width % heads == 0 && (parts == 1 || parts == 3),
                "The attention heads do not fit the layers.");
        require(attention_norm.width() == width && output_norm.width() == width, "The norms do not fit the layers.");
        std::vector<Linear> linears;
        for (const CheckedLinear& each : projections) linears.push_back(of_shape(each, 3 * width / parts, width));
        return {linears,
                of_shape(attention_output, width, width),
                attention_norm.norm,
                of_shape(intermediate, inner, width),
                of_shape(output, width, inner),
                output_norm.norm};
    }
};

// Runs `hidden` [T, D] through the layers, and writes the rows `read` to `out`. `halfway`, if given, gets those rows
// as the last layer's feed-forward network reads them.
inline void encode(int threads, const std::vector<CheckedLayer*>& layers, Input<2> hidden,
                   const std::vector<long>& lengths, std::optional<std::vector<long>> read, Output<2> out,
                   Output<2> halfway) {
    const long tokens = hidden.shape(0), width = hidden.shape(1);
    require(!layers.empty() && tokens > 0, "The encoder needs at least one layer and one token.");
    std::vector<long> starts{0};
    for (long length : lengths) {
        require(length >= 0 && length <= tokens - starts.back(), "The lengths do not add up to the tokens.");
        if (length) starts.push_back(starts.back() + length);
    }
    require(starts.back() == tokens, "The lengths do not add up to the tokens.");
    if (!read) {
        read.emplace(tokens);
        std::iota(read->begin(), read->end(), 0);
    }
    for (size_t i = 0; i < read->size(); i++) {
        require((*read)[i] > (i ? (*read)[i - 1] : -1) && (*read)[i] < tokens,
                "The rows to read must ascend, and lie among the tokens.");
    }
    require(has_shape(out, read->size(), width) && (!halfway.is_valid() || has_shape(halfway, read->size(), width)),
            "The result does not fit the rows to read.");
    Job job{{}, 0, {starts.data(), long(starts.size()) - 1}, hidden.data(), *read, out.data(), halfway.data()};
    for (const CheckedLayer* layer : layers) {
        require(layer, "A layer is missing.");
        job.layers.push_back(layer->checked(*layers[0], width));
    }
    job.heads = layers[0]->heads;
    nb::gil_scoped_release unlocked;
    in_formats(layers[0]->output.precision, [&](auto format, auto score_format) {
        run_encoder<decltype(format), decltype(score_format)>(threads, job);
    });
}

// Rounds `weight` [O, I] to `levels`, and writes `steps` [2, O]. Levels that are `portable` run on every build.
inline void quantize(int threads, Input<2> weight, bool portable, Array<2, int8_t> levels, Output<2> steps) {
    const long outputs = weight.shape(0), inputs = weight.shape(1);
    require(inputs % INPUT_MULTIPLE == 0 && has_shape(levels, outputs, inputs) && has_shape(steps, 2, outputs),
            "The levels and the steps do not fit the weight.");
    nb::gil_scoped_release unlocked;
    Team::run(threads, [&](Team& team) {
        team.share_rows(outputs, [&](long row) {
            const float* values = weight.data() + row * inputs;
            const float step = portable || !HAS_VNNI ? portable_step(values, inputs) : finest_step(values, inputs);
            steps(0, row) = step;
            steps(1, row) = step * round_to_levels(values, inputs, step, levels.data() + row * inputs);
        });
    });
}

inline void round_to_bf16(int threads, Input<2> weight, Array<2, uint16_t> out) {
    const long rows = weight.shape(0), width = weight.shape(1);
    require(has_shape(out, rows, width), "The result does not fit the weight.");
    nb::gil_scoped_release unlocked;
    Team::run(threads, [&](Team& team) {
        team.share_rows(rows, [&](long row) {
            convert(weight.data() + row * width, width, reinterpret_cast<Bfloat*>(out.data()) + row * width);
        });
    });
}

inline void add_inference(nb::module_& module) {
    // Nothing is converted on the way in, since a result would then be written to a copy.
    auto array = [](const char* name) { return nb::arg(name).noconvert(); };
    auto maybe = [](const char* name) { return nb::arg(name).noconvert().none() = nb::none(); };
    const nb::arg threads("threads");
    module.attr("INPUT_MULTIPLE") = INPUT_MULTIPLE;
    module.attr("MOST_INPUTS") = MOST_INPUTS;
    nb::class_<CheckedLinear>(module, "Linear")
        .def(nb::init<Array<2, nb::ro>, Input<1>, Input<2>, Input<2>>(), array("weight"), maybe("bias"), maybe("steps"),
             maybe("smoothing"))
        .def_prop_ro("outputs", [](const CheckedLinear& self) { return self.linear.outputs; })
        .def("packed", &CheckedLinear::packed, threads)
        .def("apply", &CheckedLinear::apply, threads, array("rows"), array("out"), nb::arg("gelu") = false);
    nb::class_<CheckedNorm>(module, "Norm")
        .def(nb::init<Input<1>, Input<1>, float>(), array("weight"), array("bias"), nb::arg("epsilon"))
        .def("apply_in_place", &CheckedNorm::apply_in_place, array("rows"));
    nb::class_<CheckedLayer>(module, "Layer")
        .def(nb::init<long, std::vector<CheckedLinear>, CheckedLinear, CheckedNorm, CheckedLinear, CheckedLinear,
                      CheckedNorm>())
        .def("packed", &CheckedLayer::packed, threads);
    module.def("encode", encode, threads, nb::arg("layers"), array("hidden"), nb::arg("lengths"),
               nb::arg("read").none(), array("out"), maybe("halfway"));
    module.def("quantize", quantize, threads, array("weight"), nb::arg("portable"), array("levels"), array("steps"));
    module.def("round_to_bf16", round_to_bf16, threads, array("weight"), array("out"));
}

}  // namespace BUILD_NAME
