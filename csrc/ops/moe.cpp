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
    int slot;  // the row of the grouped buffers
};

struct Moe {
    Program& program;
    MoeSpec spec;
    BufferRef input, scores, output;
    BufferRef grouped, hidden;  // `grouped` holds the experts' inputs, and later their outputs
    std::vector<Choice> choices = {};
    std::vector<Range> slots = {};  // per expert
    std::vector<int> token_of_slot = {};
    std::vector<Product> products = {};

    void operator()(int rows) {
        ThreadPool& pool = program.cpu->pool;
        choices.resize(rows * spec.top_k);
        pool.for_each(rows, [&](int row, int) { route(row); });
        assign_slots();
        const Matrix &gate_up = *spec.gate_ups[0], &down = *spec.downs[0];
        for_each_slot([&](int slot) {
            const float* row = input->row(token_of_slot[slot]);
            if (gate_up.input_groups()) program.multiplier.quantize(gate_up, row, slot);
            else std::copy_n(row, input->width, grouped->row(slot));
        });
        multiply(spec.gate_ups, *grouped, *hidden);
        if (down.input_groups()) {
            for_each_slot(
                [&](int slot) { program.multiplier.quantize(down, hidden->row(slot), slot); });
        }
        multiply(spec.downs, *hidden, *grouped);
        pool.for_each(rows, [&](int row, int) { combine(row); });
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

    void assign_slots() {
        const int tile = program.multiplier.tile_rows();
        slots.assign(scores->width, {0, 0});
        for (const Choice& choice : choices) slots[choice.expert].end++;
        int next = 0;
        for (Range& range : slots) {
            const int room = ceil_div(range.end, tile) * tile;
            range = {next, next};
            next += room;
        }
        token_of_slot.assign(next, -1);
        for (size_t i = 0; i < choices.size(); i++) {
            choices[i].slot = slots[choices[i].expert].end++;
            token_of_slot[choices[i].slot] = i / spec.top_k;
        }
    }

    template <class Body>
    void for_each_slot(const Body& body) const {
        const int tile = program.multiplier.tile_rows();
        program.cpu->pool.for_each(token_of_slot.size() / tile, [&](int task, int) {
            for (int slot = task * tile; slot < (task + 1) * tile; slot++) {
                if (token_of_slot[slot] >= 0) body(slot);
            }
        });
    }

    void multiply(const std::vector<MatrixRef>& matrices, const Buffer& from, const Buffer& to) {
        products.clear();
        for (size_t expert = 0; expert < slots.size(); expert++) {
            if (slots[expert].end == slots[expert].first) continue;
            products.push_back(
                program.multiplier.product(*matrices[expert], from, slots[expert], to));
        }
        program.multiplier.multiply(products.data(), products.size(), matrices[0]->panel_count());
    }

    void combine(int row) const {
        float* sum = output->row(row);
        std::fill_n(sum, output->width, 0);
        for (int i = row * spec.top_k; i < (row + 1) * spec.top_k; i++) {
            const float* result = grouped->row(choices[i].slot);
            program.kernels.blend(sum, 1, result, choices[i].weight, output->width, sum);
        }
    }
};

void reserve_alike(Program& program, const std::vector<MatrixRef>& matrices, int slots) {
    const MatrixSpec& first = matrices[0]->spec();
    for (const MatrixRef& matrix : matrices) {
        const MatrixSpec& own = matrix->spec();
        check(own.rows == first.rows && own.columns == first.columns &&
                  own.format == first.format && own.gated == first.gated,
              "the experts must have one shape and format");
        program.multiplier.reserve(*matrix, slots);
    }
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

    const int slots = program.max_rows * spec.top_k + experts * program.multiplier.tile_rows();
    reserve_alike(program, spec.gate_ups, slots);
    reserve_alike(program, spec.downs, slots);
    const BufferRef grouped = program.scratch(0, slots, input->width);
    const BufferRef hidden = program.scratch(1, slots, gate_up.outputs());
    program.add_batch_op(scope,
                         Moe{program, std::move(spec), input, scores, output, grouped, hidden});
}

}  // namespace treadle::ops
