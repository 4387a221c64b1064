// The working memory of matrix products, which all of a program's products share.
#pragma once

#include "runtime/batch.h"
#include "runtime/matrix.h"

namespace treadle {

class Multiplier {
public:
    explicit Multiplier(Cpu& cpu) : cpu_(cpu) {}

    // Room for the input of a matrix. It is shared, so it holds only until the next product.
    class Input {
    public:
        void prepare(const float* values, int row) const {
            kernels_.prepare_row(panels_, values, at(row), block_stride_);
        }

        // A long row can be prepared in parts.
        int parts() const { return panels_.columns < 4 * kPartColumns ? 1 : ceil_div(panels_.columns, kPartColumns); }

        void prepare(const float* values, int row, int part) const {
            if (parts() == 1) return prepare(values, row);
            const int first = part * kPartColumns;
            Panels own = panels_;
            own.columns = std::min(kPartColumns, panels_.columns - first);
            kernels_.prepare_row(own, values + first, at(row) + first / kBlockColumns * block_stride_,
                                 block_stride_);
        }

        void copy(int from_row, int to_row) const {
            for (size_t block = 0; block * kBlockColumns < size_t(panels_.columns); block++) {
                const size_t offset = block * block_stride_;
                std::copy_n(at(from_row) + offset, row_bytes_, at(to_row) + offset);
            }
        }

        // Any matrix that is packed as the one that this was made for will do.
        Product product(const Matrix& matrix, Range rows, float* output, size_t stride) const {
            return {matrix.panels(),
                    matrix.bias(),
                    matrix.spec().activation,
                    matrix.spec().gated,
                    rows.end - rows.first,
                    at(rows.first),
                    block_stride_,
                    output + rows.first * stride,
                    stride};
        }

    private:
        friend Multiplier;
        static constexpr int kPartColumns = 8 * kBlockColumns;

        // An odd number of rows keeps a row's blocks out of each other's cache sets.
        Input(const Memory& memory, const Matrix& matrix, int rows)
            : memory_(memory),
              kernels_(matrix.cpu().kernels),
              panels_(matrix.panels()),
              row_bytes_(matrix.input_bytes()),
              block_stride_((rows | 1) * row_bytes_) {}

        uint8_t* at(int row) const { return memory_.get() + row * row_bytes_; }

        const Memory& memory_;
        const Kernels& kernels_;
        Panels panels_;
        size_t row_bytes_, block_stride_;
    };

    Input reserve(const Matrix& matrix, int rows) {
        check(&matrix.cpu() == &cpu_, "the matrix was packed for other kernels");
        const Input input(memory_, matrix, rows);
        const size_t bytes = ceil_div(matrix.spec().columns, kBlockColumns) * input.block_stride_ +
                             kOverreadRows * input.row_bytes_;
        if (bytes > bytes_) memory_ = map_memory(bytes_ = bytes);
        return input;
    }

    // All the products have `panels` panels, and read inputs like this one.
    void multiply(const Input& input, const Product* products, int count, int panels);

private:
    Cpu& cpu_;
    Memory memory_;
    size_t bytes_ = 0;
};

}  // namespace treadle
