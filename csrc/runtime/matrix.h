// A linear layer's weights, packed for the kernels.
#pragma once

#include <memory>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/memory.h"
#include "runtime/source.h"

namespace treadle {

struct MatrixSpec {
    int rows, columns;
    Format format;
    // All that a coded matrix will be filled from; floats go as Q8_0.
    std::vector<DataType> block_types;
    Activation activation;
    bool gated;  // the first half of the rows are the gates of the second half
};

class Matrix {
public:
    Matrix(std::shared_ptr<Cpu> cpu, Arena& arena, const MatrixSpec& spec);

    void fill(int first_row, const uint8_t* data, size_t bytes, DataType type);
    void set_bias(const std::vector<float>& bias);
    void read_row(int row, float* output) const;

    const Cpu& cpu() const { return *cpu_; }
    const MatrixSpec& spec() const { return spec_; }
    const Panels& panels() const { return panels_; }
    const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }
    int outputs() const { return spec_.gated ? spec_.rows / 2 : spec_.rows; }
    int panel_count() const { return ceil_div(spec_.rows, 2 * cpu_->kernels.lanes); }
    // In a quantized row of its input; 0 if it takes floats.
    int input_groups() const;

private:
    int channel_of(int row) const;
    void pack(int row, const uint8_t* data, DataType type, std::vector<float>& scratch);

    std::shared_ptr<Cpu> cpu_;
    MatrixSpec spec_;
    Memory memory_;
    Panels panels_ = {};
    std::vector<float> bias_;
};

}  // namespace treadle
