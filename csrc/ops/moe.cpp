// Tokens are grouped by expert, so each expert's weights are read once. A token's experts are
// summed in the order of its own scores, whatever else is in the batch.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "ops/ops.h"

namespace treadle::ops {
namespace {

struct Choice {
    int expert;
    float weight;
    int slot;  // the row among those that are grouped by expert
};

struct Moe {
    Program& program;
    MoeSpec spec;
    BufferRef input, scores, output;
    BufferRef hidden, results;  // a row for each slot
    Multiplier::Input gate_up_input, down_input;
    std::vector<Choice> choices;
    std::vector<Range> slots = {};  // per expert
    std::vector<Product> products = {};

    void run_experts(int rows) {
        ThreadPool& pool = program.cpu->pool;
        const int top_k = spec.top_k;
        assign_slots(rows * top_k);
        pool.for_each(rows, [&](int row, int) {
            const Choice* own = &choices[row * top_k];
            gate_up_input.prepare(input->row(row), own->slot);
            for (int i = 1; i < top_k; i++) gate_up_input.copy(own->slot, own[i].slot);
        });
        multiply(spec.gate_ups, gate_up_input, *hidden);
        pool.for_each(rows, [&](int task, int) {
            for (int i = task * top_k; i < (task + 1) * top_k; i++) down_input.prepare(hidden->row(i), i);
        });
        multiply(spec.downs, down_input, *results);
    }

    void route(int row) {
        static thread_local std::vector<float> weights;
        const int experts = scores->width;
        weights.resize(experts);
        const float* own = scores->row(row);
        // A row with a NaN takes any experts, and stays NaN through its total.
        const int best = std::max(program.kernels.argmax(own, experts), 0);
        const float total =
            program.kernels.exponentiate(own, experts, own[best], 1, weights.data());
        Choice *first = &choices[row * spec.top_k], *end = first + spec.top_k;
        float chosen = 0;
        for (Choice* choice = first; choice != end; choice++) {
            choice->expert = std::max(program.kernels.argmax(weights.data(), experts), 0);
            chosen += choice->weight = std::exchange(weights[choice->expert], -1);
        }
        for (Choice* choice = first; choice != end; choice++) {
            choice->weight /= spec.normalize && !std::isnan(total) ? chosen : total;
            if (!spec.expert_scales.empty()) choice->weight *= spec.expert_scales[choice->expert];
        }
    }

    void assign_slots(int total) {
        slots.assign(scores->width, {0, 0});
        for (int i = 0; i < total; i++) slots[choices[i].expert].end++;
        int next = 0;
        for (Range& range : slots) {
            const int count = range.end;
            range = {next, next};
            next += count;
        }
        for (int i = 0; i < total; i++) choices[i].slot = slots[choices[i].expert].end++;
    }

    void multiply(const std::vector<MatrixRef>& matrices, const Multiplier::Input& from,
                  const Buffer& to) {
        products.clear();
        for (size_t expert = 0; expert < slots.size(); expert++) {
            if (slots[expert].end == slots[expert].first) continue;
            products.push_back(from.product(*matrices[expert], slots[expert], to.row(0), to.stride));
        }
        program.multiplier.multiply(from, products.data(), products.size(),
                                    matrices[0]->panel_count());
    }

    void combine(int row) const {
        float* sum = output->row(row);
        std::fill_n(sum, output->width, 0);
        for (int i = row * spec.top_k; i < (row + 1) * spec.top_k; i++) {
            const float* result = results->row(choices[i].slot);
            program.kernels.blend(sum, 1, result, choices[i].weight, output->width, sum);
        }
    }
};

Multiplier::Input reserve_alike(Program& program, const std::vector<MatrixRef>& matrices,
                                int slots) {
    const MatrixSpec& first = matrices[0]->spec();
    for (const MatrixRef& matrix : matrices) {
        const MatrixSpec& own = matrix->spec();
        check(own.rows == first.rows && own.columns == first.columns &&
                  own.format == first.format && own.gated == first.gated &&
                  (own.format != Format::coded || own.coding == first.coding) &&
                  own.fine_input == first.fine_input && &matrix->cpu() == program.cpu.get(),
              "the experts must have one shape and format");
    }
    return program.multiplier.reserve(*matrices[0], slots);
}

}  // namespace

void moe(Program& program, Scope scope, BufferRef input, BufferRef scores, MoeSpec spec,
         BufferRef output) {
    const size_t experts = scores->width;
    check(spec.gate_ups.size() == experts && spec.downs.size() == experts &&
              (spec.expert_scales.empty() || spec.expert_scales.size() == experts),
          "there must be one score for each expert");
    check(spec.top_k >= 1 && spec.top_k <= std::min(scores->width, 1024), "top_k is out of range");
    const Matrix &gate_up = *spec.gate_ups[0], &down = *spec.downs[0];
    check(gate_up.outputs() == down.spec().columns && down.outputs() == input->width,
          "an expert's two matrices do not fit together");
    for (const BufferRef& buffer : {input, output})
        program.check_buffer(buffer, gate_up.spec().columns);
    program.check_buffer(scores, experts);

    const int slots = program.max_rows * spec.top_k;
    const auto layer = std::make_shared<Moe>(
        Moe{program, spec, input, scores, output, program.scratch(0, slots, gate_up.outputs()),
            program.scratch(1, slots, input->width), reserve_alike(program, spec.gate_ups, slots),
            reserve_alike(program, spec.downs, slots), std::vector<Choice>(slots)});
    program.add_row_op(scope, [layer](int row) { layer->route(row); });
    program.add_batch_op(scope, [layer](int rows) { layer->run_experts(rows); });
    program.add_row_op(scope, [layer](int row) { layer->combine(row); });
}

}  // namespace treadle::ops
