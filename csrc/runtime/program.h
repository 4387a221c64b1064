// A forward pass, recorded once as a list of stages and then replayed for each batch.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/attention.h"
#include "runtime/batch.h"
#include "runtime/kv_cache.h"
#include "runtime/matrix.h"

namespace treadle {

// Which rows an op works on: one per token, or those that `take_rows` has picked.
enum class Scope { tokens, taken };

class Program {
public:
    using BufferRef = std::shared_ptr<Buffer>;
    using MatrixRef = std::shared_ptr<Matrix>;

    Program(std::shared_ptr<Cpu> cpu, std::shared_ptr<KvCache> cache, int max_rows);
    Program(const Program&) = delete;  // its ops point back to it

    // These record an op, after checking its shapes.
    void embed(MatrixRef table, BufferRef output);
    // A row gets the cosines, then the sines, of its position times each frequency.
    void rotary_angles(std::vector<float> frequencies, float scale, BufferRef output);
    void add(Scope scope, BufferRef left, BufferRef right, BufferRef output);
    void rms_norm(Scope scope, BufferRef input, const Source& weight, float eps, BufferRef output);
    void linear(Scope scope, BufferRef input, MatrixRef matrix, BufferRef output);
    // Rotates the queries and keys in `qkv`, writes keys and values to the cache, and attends.
    void attention(BufferRef qkv, BufferRef angles, int layer, int query_heads, float scale,
                   BufferRef output);
    void take_rows(BufferRef input, BufferRef output);

    void run(const std::vector<Sequence>& sequences, const std::vector<int>& taken_rows);

private:
    using RowOp = std::function<void(int row)>;

    // Row ops that follow one another share a parallel loop. `whole` needs all their rows.
    struct Stage {
        Scope scope;
        std::vector<RowOp> row_ops;
        std::function<void(int rows)> whole;
    };

    Stage& open_stage(Scope scope);
    void check_buffer(const BufferRef& buffer, int width) const;
    void read_batch(const std::vector<Sequence>& sequences, const std::vector<int>& taken_rows);
    void run_row_ops(const Stage& stage, int rows);

    std::shared_ptr<Cpu> cpu_;
    const Kernels& kernels_;
    std::shared_ptr<KvCache> cache_;
    int max_rows_;
    int token_limit_ = INT32_MAX, take_limit_ = INT32_MAX;
    std::vector<Stage> stages_;
    Attention attention_;
    std::vector<QuantizedGroup> quantized_;
    Memory panel_scratch_;
    size_t scratch_per_thread_ = 0;
    std::vector<Row> rows_;
    std::vector<int> taken_rows_;
};

}  // namespace treadle
