#include "runtime/program.h"

#include <algorithm>
#include <cmath>

namespace treadle {

Program::Program(std::shared_ptr<Cpu> cpu, std::shared_ptr<KvCache> cache, int max_rows)
    : cpu_(std::move(cpu)),
      kernels_(cpu_->kernels),
      cache_(std::move(cache)),
      max_rows_(max_rows),
      attention_(*cpu_) {
    check(max_rows >= 1, "a program needs at least one row");
}

Program::Stage& Program::open_stage(Scope scope) {
    if (stages_.empty() || stages_.back().whole || stages_.back().scope != scope) {
        stages_.push_back({scope, {}, {}});
    }
    return stages_.back();
}

void Program::check_buffer(const BufferRef& buffer, int width) const {
    check(buffer->width == width, "a buffer has the wrong width");
    check(buffer->rows >= max_rows_, "a buffer has too few rows");
}

void Program::embed(MatrixRef table, BufferRef output) {
    check(&table->cpu() == cpu_.get(), "the table was packed for other kernels");
    check_buffer(output, table->columns());
    token_limit_ = std::min(token_limit_, table->rows());
    open_stage(Scope::tokens).row_ops.push_back([=](int row) {
        table->read_row(rows_[row].token_id, output->row(row));
    });
}

void Program::rotary_angles(std::vector<float> frequencies, float scale, BufferRef output) {
    const int pairs = frequencies.size();
    check_buffer(output, 2 * pairs);
    open_stage(Scope::tokens).row_ops.push_back([=](int row) {
        for (int i = 0; i < pairs; i++) {
            const float angle = rows_[row].position * frequencies[i];
            output->row(row)[i] = std::cos(angle) * scale;
            output->row(row)[pairs + i] = std::sin(angle) * scale;
        }
    });
}

void Program::add(Scope scope, BufferRef left, BufferRef right, BufferRef output) {
    for (const BufferRef& buffer : {left, right, output}) check_buffer(buffer, output->width);
    open_stage(scope).row_ops.push_back([=](int row) {
        kernels_.add(left->row(row), right->row(row), output->width, output->row(row));
    });
}

void Program::rms_norm(Scope scope, BufferRef input, const Source& weight, float eps,
                       BufferRef output) {
    const std::vector<float> gains = to_floats(*cpu_, weight);
    for (const BufferRef& buffer : {input, output}) check_buffer(buffer, gains.size());
    open_stage(scope).row_ops.push_back([=](int row) {
        kernels_.rms_norm(input->row(row), gains.data(), eps, output->width, output->row(row));
    });
}

void Program::linear(Scope scope, BufferRef input, MatrixRef matrix, BufferRef output) {
    check(&matrix->cpu() == cpu_.get(), "the matrix was packed for other kernels");
    check(input != output, "a product cannot overwrite its input");
    check_buffer(input, matrix->columns());
    check_buffer(output, matrix->outputs());
    Stage& stage = open_stage(scope);
    if (matrix->is_quantized()) {
        const size_t tile = kernels_.quantized_tile_rows, groups = ceil_div(input->width, kGroupSize);
        quantized_.resize(std::max(quantized_.size(), ceil_div(max_rows_, tile) * tile * groups));
        const size_t scratch = kernels_.panel_bytes(Format::int8, input->width);
        if (scratch > scratch_per_thread_) {
            scratch_per_thread_ = scratch;
            panel_scratch_ = map_memory(scratch * cpu_->pool.size(), false);
        }
        stage.row_ops.push_back([=](int row) {
            QuantizedGroup* first = &quantized_[row / tile * tile * groups + row % tile];
            kernels_.quantize_row(input->row(row), input->width, first);
        });
    }
    stage.whole = [=](int rows) {
        Product product = matrix->product();
        product.rows = rows;
        product.input = input->row(0), product.input_stride = input->stride;
        product.quantized = quantized_.data();
        product.output = output->row(0), product.output_stride = output->stride;
        cpu_->pool.for_each(matrix->panel_count(), [&](int panel, int thread) {
            uint8_t* scratch = panel_scratch_.get() + thread * scratch_per_thread_;
            kernels_.multiply_panel(product, panel, scratch);
        });
    };
}

void Program::attention(BufferRef qkv, BufferRef angles, int layer, int query_heads, float scale,
                        BufferRef output) {
    const KvCache::Layer shape = cache_->layer(layer);
    const int head_dim = shape.head_dim, pairs = angles->width / 2;
    check(query_heads >= 1 && query_heads <= 4096 && query_heads % shape.heads == 0,
          "the query heads must be a multiple of the KV heads");
    check(2 * pairs <= head_dim, "the angles are wider than a head");
    check(scale > 0, "the attention scale must be positive");
    check_buffer(angles, 2 * pairs);
    check_buffer(qkv, (query_heads + 2 * shape.heads) * head_dim);
    check_buffer(output, query_heads * head_dim);
    Stage& stage = open_stage(Scope::tokens);
    stage.row_ops.push_back([=](int row) {
        float* heads = qkv->row(row);
        const float* cosines = angles->row(row);
        for (int head = 0; head < query_heads + shape.heads; head++) {
            kernels_.rotate_head(heads + head * head_dim, cosines, cosines + pairs, pairs);
        }
        const int position = rows_[row].position, page = rows_[row].pages[position / kPageSize];
        for (int head = 0; head < shape.heads; head++) {
            const float* key = heads + (query_heads + head) * head_dim;
            kernels_.store_head(key, key + shape.heads * head_dim, head_dim, position % kPageSize,
                                cache_->keys(shape, head, page), cache_->values(shape, head, page));
        }
    });
    stage.whole = [=](int) {
        attention_.run({*cache_, shape, query_heads, scale, *qkv, *output}, rows_);
    };
}

void Program::take_rows(BufferRef input, BufferRef output) {
    check(input != output, "rows cannot be taken in place");
    check_buffer(output, input->width);
    take_limit_ = std::min(take_limit_, input->rows);
    // Not a row op: it reads rows other than its own, which a later op may overwrite.
    open_stage(Scope::taken).whole = [=](int rows) {
        for (int row = 0; row < rows; row++) {
            std::copy_n(input->row(taken_rows_[row]), input->width, output->row(row));
        }
    };
}

void Program::read_batch(const std::vector<Sequence>& sequences, const std::vector<int>& taken_rows) {
    rows_.clear();
    for (const Sequence& sequence : sequences) {
        check(sequence.start >= 0 && sequence.start < 1 << 30, "a position is out of range");
        check(sequence.start + sequence.token_ids.size() <= sequence.pages.size() * kPageSize,
              "a sequence has too few pages");
        for (int page : sequence.pages) {
            check(page >= 0 && page < cache_->pages(), "a page is outside the cache");
        }
        int position = sequence.start;
        for (int token_id : sequence.token_ids) {
            check(token_id >= 0 && token_id < token_limit_, "a token is outside the vocabulary");
            rows_.push_back({token_id, position++, sequence.pages.data()});
        }
    }
    check(std::max(rows_.size(), taken_rows.size()) <= size_t(max_rows_), "the batch is too large");
    for (int row : taken_rows) check(row >= 0 && row < take_limit_, "a taken row is out of range");
    taken_rows_ = taken_rows;
}

void Program::run_row_ops(const Stage& stage, int rows) {
    const int task_rows = kernels_.quantized_tile_rows;  // a tile's rows share cache lines
    cpu_->pool.for_each(ceil_div(rows, task_rows), [&](int task, int) {
        for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); row++) {
            for (const RowOp& op : stage.row_ops) op(row);
        }
    });
}

void Program::run(const std::vector<Sequence>& sequences, const std::vector<int>& taken_rows) {
    read_batch(sequences, taken_rows);
    for (const Stage& stage : stages_) {
        const int rows = stage.scope == Scope::tokens ? rows_.size() : taken_rows_.size();
        if (rows == 0) continue;
        if (!stage.row_ops.empty()) run_row_ops(stage, rows);
        if (stage.whole) stage.whole(rows);
    }
}

}  // namespace treadle
