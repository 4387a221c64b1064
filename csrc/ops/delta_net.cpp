#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace treadle::ops {
namespace {

// A causal convolution of the input's first columns, which goes on from each sequence's tail.
struct Convolution {
    Program& program;
    std::shared_ptr<StateCache> cache;
    int layer;
    StateShape shape;
    std::vector<float> taps;
    BufferRef input;

    Convolution(Program& program, std::shared_ptr<StateCache> cache, int layer,
                std::vector<float> weights, BufferRef input)
        : program(program), cache(cache), layer(layer), shape(cache->shape(layer)),
          taps(std::move(weights)), input(input) {
        check(taps.size() == size_t(shape.conv_taps) * shape.conv_columns(),
              "a convolution has the wrong size");
        check(!program.limits.states || program.limits.states == cache,
              "layers of one kind share a pool");
        program.limits.states = cache;
    }

    // The sequence's input at `index`. Negative ones are from earlier steps.
    const float* input_at(const Sequence& sequence, int index) const {
        if (index >= 0) return input->row(sequence.first_row + index);
        const float* tail = cache->tail(sequence.state_slot, layer);
        return tail + (shape.conv_taps - 1 + index) * shape.conv_columns();
    }

    void apply(int row, Activation activation, float* output) const {
        const Sequence& sequence = *program.rows[row].sequence;
        const float* rows[StateCache::kMaxTaps];
        for (int tap = 0; tap < shape.conv_taps; tap++) {
            rows[tap] = input_at(sequence, row - sequence.first_row - (shape.conv_taps - 1) + tap);
        }
        program.kernels.convolve(rows, taps.data(), shape.conv_taps, shape.conv_columns(),
                                 activation, output);
    }

    void keep_tail(const Sequence& sequence) const {
        const int kept = shape.conv_taps - 1, columns = shape.conv_columns();
        float* tail = cache->tail(sequence.state_slot, layer);
        for (int i = 0; i < kept; i++) {
            const float* source = input_at(sequence, sequence.certain() - kept + i);
            std::memmove(tail + i * columns, source, columns * sizeof(float));
        }
    }
};

struct DeltaNet : Convolution {
    DeltaNetSpec spec;
    BufferRef mixed, output;
    Norm query_norm, key_norm;

    void operator()(int rows) const {
        ThreadPool& pool = program.cpu->pool;
        pool.for_each(rows, [&](int row, int) { mix(row); });
        const int heads = shape.value_heads;
        pool.for_each(program.sequences.size() * heads, [&](int task, int) {
            const Sequence& sequence = program.sequences[task / heads];
            if (task % heads == 0) keep_tail(sequence);
            recur(sequence, task % heads);
        });
    }

    void mix(int row) const {
        float* head = mixed->row(row);
        apply(row, Activation::silu, head);
        for (int i = 0; i < 2 * shape.key_heads; i++, head += shape.key_dim) {
            (i < shape.key_heads ? query_norm : key_norm).apply(program.kernels, head, head);
        }
    }

    void recur(const Sequence& sequence, int head) const {
        const int tokens = sequence.token_ids.size(), first = sequence.first_row;
        const int value_at = head * shape.value_dim, keys = shape.key_heads * shape.key_dim;
        const int key_at = head / (shape.value_heads / shape.key_heads) * shape.key_dim;
        const int gates_at = shape.conv_columns(), rates_at = gates_at + output->width;
        static thread_local std::vector<float> decays, rates;
        decays.resize(tokens), rates.resize(tokens);
        for (int i = 0; i < tokens; i++) {
            const float* own = input->row(first + i) + rates_at + head;
            const float step = own[shape.value_heads] + spec.decay_bias[head];
            const float exponent =
                spec.decay_rate[head] * (step > 20 ? step : std::log1p(std::exp(step)));
            decays[i] = exponent < -30 ? 0 : std::exp(exponent);  // or the state would go denormal
            rates[i] = 1 / (1 + std::exp(-own[0]));
        }
        const auto advance = [&](int from, int end, float* state) {
            const float* row = mixed->row(first + from);
            program.kernels.delta_rule({end - from, shape.key_dim, shape.value_dim, row + key_at,
                                        row + keys + key_at, row + 2 * keys + value_at, mixed->stride,
                                        &decays[from], &rates[from], state,
                                        output->row(first + from) + value_at, output->stride});
        };
        float* state = spec.cache->head(sequence.state_slot, spec.layer, head);
        advance(0, sequence.certain(), state);
        if (sequence.guesses) {
            struct alignas(64) Line {
                float floats[kMaxLanes];
            };
            static thread_local std::vector<Line> copy;
            copy.resize(shape.head_floats() / kMaxLanes);
            std::memcpy(copy.data(), state, shape.head_floats() * sizeof(float));
            advance(sequence.certain(), tokens, reinterpret_cast<float*>(copy.data()));
        }
        for (int i = first; i < first + tokens; i++) {
            float* result = output->row(i) + value_at;
            spec.norm.apply(program.kernels, result, result);
            const float* gates = input->row(i) + gates_at + value_at;
            program.kernels.gate(result, gates, Activation::silu, shape.value_dim, result);
        }
    }
};

// Scales a head to this length, as an RMS norm.
Norm to_length(float length, int width) {
    return {std::vector<float>(width, length / std::sqrt(float(width))), 1e-6f / width, {}};
}

}  // namespace

void convolve(Program& program, BufferRef input, std::shared_ptr<StateCache> cache, int layer,
              std::vector<float> taps, BufferRef output) {
    const Convolution convolution(program, cache, layer, std::move(taps), input);
    check(input != output, "a convolution cannot overwrite its input");
    for (const BufferRef& buffer : {input, output})
        program.check_buffer(buffer, convolution.shape.conv_columns());
    program.add_batch_op(Scope::tokens, [=, &program](int rows) {
        program.cpu->pool.for_each(rows, [&](int row, int) {
            convolution.apply(row, Activation::none, output->row(row));
        }, "convolve");
        for (const Sequence& sequence : program.sequences) convolution.keep_tail(sequence);
    });
}

void delta_net(Program& program, BufferRef input, DeltaNetSpec spec, BufferRef output) {
    const Convolution convolution(program, spec.cache, spec.layer, std::move(spec.conv), input);
    const StateShape& shape = convolution.shape;
    const size_t heads = shape.value_heads;
    check(shape.key_dim >= 1 && spec.decay_rate.size() == heads && spec.decay_bias.size() == heads,
          "a DeltaNet vector has the wrong size");
    spec.norm.check_width(shape.value_dim);
    program.check_buffer(output, heads * shape.value_dim);
    program.check_buffer(input, shape.conv_columns() + output->width + 2 * heads);

    const BufferRef mixed = program.scratch(0, program.max_rows, shape.conv_columns());
    const Norm query_norm = to_length(1 / std::sqrt(float(shape.key_dim)), shape.key_dim);
    program.add_batch_op(Scope::tokens, DeltaNet{convolution, std::move(spec), mixed, output,
                                                 query_norm, to_length(1, shape.key_dim)});
}

}  // namespace treadle::ops
