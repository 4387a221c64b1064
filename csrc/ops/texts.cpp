// The ops on whole texts, which are embedded or classified in one pass.
#include <algorithm>
#include <cmath>

#include "ops/ops.h"

namespace treadle::ops {
namespace {

struct Task {
    const Sequence* text;
    int head;
    Range queries;
};

// Each head's bias for every distance in a program's rows, as the kernel's base 2 logarithms.
std::vector<float> spread_biases(const TextAttentionSpec& spec, int farthest) {
    const int given = spec.distance_biases.size() / spec.query_heads;
    std::vector<float> spread;
    for (int head = 0; given && head < spec.query_heads; head++) {
        for (int distance = -farthest; distance <= farthest; distance++) {
            const int index = std::clamp(given / 2 + distance, 0, given - 1);
            spread.push_back(spec.distance_biases[head * given + index] * kLog2E);
        }
    }
    return spread;
}

void pool_rows(const Kernels& kernels, const Buffer& input, const Sequence& text, PoolingMode mode,
               float* output) {
    const int end = text.token_ids.size(), first = text.first_pooled, width = input.width;
    const auto row = [&](int position) { return input.row(text.first_row + position); };
    std::copy_n(row(mode == PoolingMode::lasttoken ? end - 1 : first), width, output);
    if (mode == PoolingMode::cls || mode == PoolingMode::lasttoken) return;
    if (mode == PoolingMode::max) {
        for (int position = first + 1; position < end; position++) {
            for (int i = 0; i < width; i++) output[i] = std::max(output[i], row(position)[i]);
        }
        return;
    }
    const auto weight = [&](int position) { return mode == PoolingMode::weightedmean ? position + 1 : 1; };
    double total = 0;
    for (int position = first; position < end; total += weight(position++))
        kernels.blend(output, position > first, row(position), weight(position), width, output);
    if (mode == PoolingMode::mean_sqrt_len_tokens) total = std::sqrt(total);
    kernels.blend(output, 1 / total, output, 0, width, output);
}

}  // namespace

void text_attention(Program& program, BufferRef input, BufferRef angles, TextAttentionSpec spec,
                    BufferRef output) {
    const int head_dim = spec.head_dim, pairs = angles ? angles->width / 2 : 0;
    check(head_dim >= 1 && head_dim <= kMaxTextHeadDim && 2 * pairs <= head_dim, "a head's width is out of range");
    check(spec.kv_heads >= 1 && spec.query_heads >= 1 && spec.query_heads <= 4096 &&
              spec.query_heads % spec.kv_heads == 0, "the query heads must be a multiple of the KV heads");
    check(spec.behind >= 0 && spec.ahead >= 0, "a token must see itself");
    check(spec.distance_biases.size() % spec.query_heads == 0, "each head needs as many biases");
    for (const auto* norm : {&spec.query_norm, &spec.key_norm, &spec.value_norm}) {
        if (*norm) (*norm)->check_width(head_dim);
    }
    const int queries = spec.query_heads * head_dim, keys = spec.kv_heads * head_dim;
    check(input != output, "attention cannot overwrite its input");
    if (angles) program.check_buffer(angles, 2 * pairs);
    program.check_buffer(input, queries + 2 * keys), program.check_buffer(output, queries);

    const Kernels& kernels = program.kernels;
    if (angles || spec.query_norm || spec.key_norm || spec.value_norm) {
        program.add_row_op(Scope::tokens, [=, &kernels](int row) {
            const float* turns = angles ? angles->row(row) : nullptr;
            float *query = input->row(row), *key = query + queries;
            prepare_heads(kernels, query, spec.query_heads, head_dim, spec.query_norm, turns, pairs);
            prepare_heads(kernels, key, spec.kv_heads, head_dim, spec.key_norm, turns, pairs);
            prepare_heads(kernels, key + keys, spec.kv_heads, head_dim, spec.value_norm, nullptr, 0);
        });
    }
    const int farthest = program.max_rows + kTextQueries, group = spec.query_heads / spec.kv_heads;
    program.add_batch_op(Scope::tokens, [=, &program, &kernels, biases = spread_biases(spec, farthest),
                                         tasks = std::vector<Task>()](int) mutable {
        tasks.clear();
        for (const Sequence& text : program.sequences) {
            const int length = text.token_ids.size(), vectors = ceil_div(length, kMaxLanes);
            const int parts = ceil_div(length, kTextQueries);
            const auto edge = [&](int part) { return std::min(vectors * part / parts * kMaxLanes, length); };
            for (int i = 0; i < spec.query_heads * parts; i++)
                tasks.push_back({&text, i / parts, {edge(i % parts), edge(i % parts + 1)}});
        }
        program.cpu->pool.for_each(tasks.size(), [&](int index, int) {
            const auto& [text, head, own] = tasks[index];
            const float *row = input->row(text->first_row), *key = row + queries + head / group * head_dim;
            const float* bias = biases.empty() ? nullptr : &biases[head * (2 * farthest + 1) + farthest];
            kernels.attend_text({row + head * head_dim, key, key + keys, input->stride, head_dim,
                                 int(text->token_ids.size()), std::min(spec.behind, farthest),
                                 std::min(spec.ahead, farthest), spec.scale, bias,
                                 output->row(text->first_row) + head * head_dim, output->stride}, own);
        }, "attention");
    });
}

void pool(Program& program, BufferRef input, std::vector<PoolingMode> modes, BufferRef output) {
    check(input != output, "rows cannot be pooled in place");
    program.check_buffer(input, input->width), program.check_buffer(output, input->width * modes.size());
    program.add_batch_op(Scope::taken, [=, &program](int texts) {
        for (int row : program.taken_rows) check(size_t(row) < program.rows.size(), "no such text");
        program.cpu->pool.for_each(texts, [&](int index, int) {
            const Sequence& text = *program.rows[program.taken_rows[index]].sequence;
            for (size_t i = 0; i < modes.size(); i++)
                pool_rows(program.kernels, *input, text, modes[i], output->row(index) + i * input->width);
        }, "pool");
    });
}

}  // namespace treadle::ops
