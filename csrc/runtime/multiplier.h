// The working memory of matrix products, which all of a program's products share.
#pragma once

#include <vector>

#include "runtime/batch.h"
#include "runtime/matrix.h"

namespace treadle {

class Multiplier {
public:
    explicit Multiplier(Cpu& cpu) : cpu_(cpu), tile_(cpu.kernels.quantized_tile_rows) {}

    // A product's first row must be a multiple of this.
    int tile_rows() const { return tile_; }

    void reserve(const Matrix& matrix, int rows) {
        check(&matrix.cpu() == &cpu_, "the matrix was packed for other kernels");
        const size_t groups = ceil_div(rows, tile_) * tile_ * matrix.input_groups();
        if (groups > quantized_.size()) quantized_.resize(groups);
        if (const size_t bytes = matrix.scratch_bytes(); bytes > scratch_per_thread_) {
            scratch_per_thread_ = bytes;
            scratch_ = map_memory(bytes * cpu_.pool.size(), false);
        }
    }

    // For a matrix with `input_groups`, each row of its input passes through here first.
    void quantize(const Matrix& matrix, const float* input, int row) {
        const size_t first = row / tile_ * tile_ * matrix.input_groups() + row % tile_;
        cpu_.kernels.quantize_row(matrix.panels(), input, &quantized_[first]);
    }

    Product product(const Matrix& matrix, const Buffer& input, Range rows,
                    const Buffer& output) const {
        const QuantizedGroup* quantized =
            quantized_.data() + size_t(rows.first) * matrix.input_groups();
        return {matrix.panels(),
                matrix.bias(),
                matrix.spec().activation,
                matrix.spec().gated,
                rows.end - rows.first,
                input.row(rows.first),
                input.stride,
                quantized,
                output.row(rows.first),
                output.stride};
    }

    // All the products have `panels` panels.
    void multiply(const Product* products, int count, int panels) {
        // Few rows want several panels in a task, and then each thread should get as many tasks.
        const int threads = cpu_.pool.size(),
                  size = products[0].rows > kStreamingRows && count == 1 ? 1 : kMaxStreams;
        const int64_t shares = std::min(panels, ceil_div(panels, size * threads) * threads);
        cpu_.pool.for_each(count * shares, [&](int task, int thread) {
            const int share = task % shares;
            const Range own = {int(share * int64_t(panels) / shares),
                               int((share + 1) * int64_t(panels) / shares)};
            cpu_.kernels.multiply(products[task / shares], own,
                                  scratch_.get() + thread * scratch_per_thread_);
        });
    }

private:
    Cpu& cpu_;
    size_t tile_;
    std::vector<QuantizedGroup> quantized_;
    Memory scratch_;
    size_t scratch_per_thread_ = 0;
};

}  // namespace treadle
