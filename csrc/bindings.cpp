// The module treadle.backends.cpu._native. Its types are in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "ops/ops.h"
#include "runtime/sampler.h"

namespace nb = nanobind;
using namespace treadle;

namespace {

// Borrows the contiguous memory of any Python buffer.
class Borrowed {
public:
    explicit Borrowed(nb::handle object) {
        if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE) != 0) throw nb::python_error();
    }
    Borrowed(const Borrowed&) = delete;
    ~Borrowed() { PyBuffer_Release(&view_); }

    const uint8_t* data() const { return static_cast<const uint8_t*>(view_.buf); }
    size_t size() const { return view_.len; }

    std::vector<uint32_t> words() const {
        std::vector<uint32_t> words(view_.len / 4);
        if (!words.empty()) std::memcpy(words.data(), view_.buf, words.size() * 4);
        return words;
    }

private:
    Py_buffer view_;
};

using Ints = std::vector<int>;
using Floats = std::vector<float>;
using SequenceTuple = std::tuple<Ints, int, Ints, Ints, int>;
using DrawTuple = std::tuple<const SamplingRules*, int, int, std::vector<int>, nb::object>;

void run_program(Program& program, std::vector<SequenceTuple> tuples, std::vector<int> taken_rows) {
    std::vector<Sequence> sequences;
    for (auto& [token_ids, start, pages, window_pages, state_slot] : tuples) {
        sequences.push_back(
            {std::move(token_ids), start, std::move(pages), std::move(window_pages), state_slot});
    }
    nb::gil_scoped_release unlocked;
    program.run(std::move(sequences), std::move(taken_rows));
}

auto sample_rows(Cpu& cpu, const Buffer& logits, std::vector<DrawTuple> tuples) {
    std::vector<Draw> draws;
    for (auto& [rules, position, given_token, history, mask] : tuples) {
        draws.push_back({rules, position, given_token, std::move(history), Borrowed(mask).words()});
    }
    nb::gil_scoped_release unlocked;
    std::vector<std::tuple<int, float, TokenValues, TokenValues>> results;
    for (Drawn& drawn : sample(cpu, logits, draws)) {
        results.emplace_back(drawn.token_id, drawn.logprob, std::move(drawn.top),
                             std::move(drawn.requested));
    }
    return results;
}

void fill_matrix(Matrix& matrix, int first_row, nb::handle data, DataType type) {
    const Borrowed borrowed(data);
    nb::gil_scoped_release unlocked;
    matrix.fill(first_row, borrowed.data(), borrowed.size(), type);
}

// The array keeps the buffer alive.
auto view_buffer(const Buffer& buffer) {
    return nb::ndarray<nb::memview, float, nb::ndim<1>>(buffer.row(0),
                                                        {buffer.rows * buffer.stride});
}

template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<const char*> members) {
    nb::enum_<Enum> bound(module, name);
    int value = 0;
    for (const char* member : members) bound.value(member, Enum(value++));
}

void bind_memory(nb::module_& module) {
    bind_enum<Format>(module, "Format", {"f32", "f16", "bf16", "int8", "int4", "coded"});
    bind_enum<DataType>(module, "DataType",
                        {"f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k",
                         "q3_k", "q4_k", "q5_k", "q6_k"});
    bind_enum<Activation>(module, "Activation", {"none", "silu", "gelu_tanh", "sigmoid"});
    nb::class_<Arena>(module, "Arena")
        .def(nb::init<>())
        .def_prop_ro("total_bytes", &Arena::total_bytes);
    nb::class_<KvCache>(module, "KvCache").def(nb::init<int, std::vector<std::pair<int, int>>>());
    nb::class_<StateShape>(module, "StateShape").def(nb::init<int, int, int, int, int>());
    nb::class_<StateCache>(module, "StateCache")
        .def(nb::init<int, std::vector<StateShape>>())
        .def("copy", &StateCache::copy);
    nb::class_<MatrixSpec>(module, "MatrixSpec")
        .def(nb::init<int, int, Format, std::vector<DataType>, Activation, bool>());
    nb::class_<Matrix>(module, "Matrix")
        .def(nb::init<std::shared_ptr<Cpu>, Arena&, const MatrixSpec&>())
        .def_prop_ro("columns", [](const Matrix& matrix) { return matrix.spec().columns; })
        .def_prop_ro("outputs", &Matrix::outputs)
        .def("fill", fill_matrix)
        .def("set_bias", &Matrix::set_bias);
    nb::class_<Buffer>(module, "Buffer")
        .def(nb::init<int, int>())
        .def_ro("width", &Buffer::width)
        .def_ro("stride", &Buffer::stride)
        .def("floats", view_buffer, nb::rv_policy::reference_internal);
}

void bind_program(nb::module_& module) {
    using Norm = std::optional<ops::Norm>;
    using Matrices = std::vector<ops::MatrixRef>;
    bind_enum<Scope>(module, "Scope", {"tokens", "taken"});
    nb::class_<ops::Norm>(module, "Norm").def(nb::init<Floats, float, Floats>());
    nb::class_<ops::AttentionSpec>(module, "AttentionSpec")
        .def(nb::init<std::shared_ptr<KvCache>, int, int, bool, int, float, Norm, Norm, Norm,
                      bool>());
    nb::class_<ops::DeltaNetSpec>(module, "DeltaNetSpec")
        .def(nb::init<std::shared_ptr<StateCache>, int, Floats, Floats, Floats, ops::Norm>());
    nb::class_<ops::MoeSpec>(module, "MoeSpec")
        .def(nb::init<Matrices, Matrices, int, bool, Floats>());
    nb::class_<Program>(module, "Program")
        .def(nb::init<std::shared_ptr<Cpu>, int>())
        .def("embed", ops::embed)
        .def("embed_positions", ops::embed_positions)
        .def("norm", ops::norm)
        .def("linear", ops::linear)
        .def("add", ops::add)
        .def("multiply", ops::multiply)
        .def("columns", ops::columns)
        .def("soft_cap", ops::soft_cap)
        .def("take_rows", ops::take_rows)
        .def("rotary_angles", ops::rotary_angles)
        .def("attention", ops::attention, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
        .def("delta_net", ops::delta_net)
        .def("moe", ops::moe)
        .def("call", &Program::add_batch_op)
        .def("run", run_program);
}

void bind_sampler(nb::module_& module) {
    nb::class_<SamplingRules>(module, "SamplingRules")
        .def(nb::init<>())
        .def_rw("seed", &SamplingRules::seed)
        .def_rw("temperature", &SamplingRules::temperature)
        .def_rw("top_k", &SamplingRules::top_k)
        .def_rw("top_p", &SamplingRules::top_p)
        .def_rw("min_p", &SamplingRules::min_p)
        .def_rw("frequency_penalty", &SamplingRules::frequency_penalty)
        .def_rw("presence_penalty", &SamplingRules::presence_penalty)
        .def_rw("repetition_penalty", &SamplingRules::repetition_penalty)
        .def_rw("logit_bias", &SamplingRules::logit_bias)
        .def_rw("prompt_length", &SamplingRules::prompt_length)
        .def_rw("min_new_tokens", &SamplingRules::min_new_tokens)
        .def_rw("stop_token_ids", &SamplingRules::stop_token_ids)
        .def_rw("logprobs", &SamplingRules::logprobs)
        .def_rw("top_logprobs", &SamplingRules::top_logprobs)
        .def_rw("requested_logprobs", &SamplingRules::requested_logprobs);
    module.def("sample", sample_rows);
}

}  // namespace

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // a process may exit with its model loaded
    module.def("usable_kernels", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
        return names;
    });
    nb::class_<Cpu>(module, "Cpu").def(nb::init<std::string, int>());
    bind_memory(module);
    bind_program(module);
    bind_sampler(module);
}
