// A linear layer's weights, packed for the kernels.
#pragma once

#include <memory>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/memory.h"

namespace treadle {

// A checkpoint's values, as they lie in its file.
struct Source {
    const void* data;
    size_t bytes;
    Format format;

    size_t count() const;
};

std::vector<float> to_floats(const Cpu& cpu, const Source& source);

class Matrix {
public:
    // The first half of a gated matrix's rows are the gates of the second half.
    Matrix(std::shared_ptr<Cpu> cpu, Arena& arena, int rows, int columns, Format format, bool gated);

    void fill(int first_row, const Source& source);
    void fill_bias(int first_row, const Source& source);
    void read_row(int row, float* output) const;

    const Cpu& cpu() const { return *cpu_; }
    int rows() const { return rows_; }
    int columns() const { return panels_.columns; }
    int outputs() const { return gated_ ? rows_ / 2 : rows_; }
    int panel_count() const;
    bool is_quantized() const;
    // With the fields that describe the weights filled in.
    Product product() const;

private:
    int channel_of(int row) const;

    std::shared_ptr<Cpu> cpu_;
    int rows_;
    bool gated_;
    Memory memory_;
    Panels panels_;
    std::vector<float> bias_;
};

}  // namespace treadle
