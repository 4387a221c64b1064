// The module treadle.backends.cpu._native. Its types are in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "runtime/program.h"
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

    Source as(Format format) const { return {view_.buf, size_t(view_.len), format}; }

    std::vector<uint32_t> words() const {
        std::vector<uint32_t> words(view_.len / 4);
        if (!words.empty()) std::memcpy(words.data(), view_.buf, words.size() * 4);
        return words;
    }

private:
    Py_buffer view_;
};

using SequenceTuple = std::tuple<std::vector<int>, int, std::vector<int>>;
using DrawTuple = std::tuple<const SamplingRules*, int, int, std::vector<int>, nb::object>;

void run_program(Program& program, std::vector<SequenceTuple> tuples, std::vector<int> taken_rows) {
    std::vector<Sequence> sequences;
    for (auto& [token_ids, start, pages] : tuples) {
        sequences.push_back({std::move(token_ids), start, std::move(pages)});
    }
    nb::gil_scoped_release unlocked;
    program.run(sequences, taken_rows);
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

float* checked_row(const Buffer& buffer, int row) {
    check(row >= 0 && row < buffer.rows, "the row is outside the buffer");
    return buffer.row(row);
}

void bind_memory(nb::module_& module) {
    nb::enum_<Format>(module, "Format")
        .value("f32", Format::f32)
        .value("f16", Format::f16)
        .value("bf16", Format::bf16)
        .value("int8", Format::int8)
        .value("int4", Format::int4);
    nb::class_<Arena>(module, "Arena").def(nb::init<>()).def_prop_ro("total_bytes", &Arena::total_bytes);
    nb::class_<KvCache>(module, "KvCache").def(nb::init<int, std::vector<std::pair<int, int>>>());
    nb::class_<Matrix>(module, "Matrix")
        .def(nb::init<std::shared_ptr<Cpu>, Arena&, int, int, Format, bool>())
        .def_prop_ro("columns", &Matrix::columns)
        .def_prop_ro("outputs", &Matrix::outputs)
        .def("fill", [](Matrix& self, int first_row, nb::handle data, Format format) {
            const Borrowed borrowed(data);
            nb::gil_scoped_release unlocked;
            self.fill(first_row, borrowed.as(format));
        })
        .def("fill_bias", [](Matrix& self, int first_row, nb::handle data, Format format) {
            self.fill_bias(first_row, Borrowed(data).as(format));
        });
    nb::class_<Buffer>(module, "Buffer")
        .def(nb::init<int, int>())
        .def_ro("width", &Buffer::width)
        .def("read", [](const Buffer& self, int row) {
            return nb::bytes(checked_row(self, row), self.width * sizeof(float));
        })
        .def("write", [](Buffer& self, int row, nb::bytes floats) {
            check(floats.size() == self.width * sizeof(float), "the row has the wrong size");
            std::memcpy(checked_row(self, row), floats.data(), floats.size());
        });
}

void bind_program(nb::module_& module) {
    using BufferRef = Program::BufferRef;
    nb::enum_<Scope>(module, "Scope").value("tokens", Scope::tokens).value("taken", Scope::taken);
    nb::class_<Program>(module, "Program")
        .def(nb::init<std::shared_ptr<Cpu>, std::shared_ptr<KvCache>, int>())
        .def("embed", &Program::embed)
        .def("rotary_angles", &Program::rotary_angles)
        .def("add", &Program::add)
        .def("rms_norm", [](Program& self, Scope scope, BufferRef input, nb::handle weight,
                            Format format, float eps, BufferRef output) {
            self.rms_norm(scope, input, Borrowed(weight).as(format), eps, output);
        })
        .def("linear", &Program::linear)
        .def("attention", &Program::attention)
        .def("take_rows", &Program::take_rows)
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
