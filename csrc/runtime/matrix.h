// A linear layer's weights, packed for the kernels.
#pragma once

#include <memory>
#include <vector>

#include "runtime/adapter.h"
#include "runtime/cpu.h"
#include "runtime/memory.h"
#include "runtime/source.h"

namespace treadle {

struct MatrixSpec {
    int rows, columns;
    Format format;
    Coding coding;  // of a coded matrix
    Activation activation;
    bool gated;  // the first half of the rows are the gates of the second half
    bool fine_input = false;  // integer formats take activations of 16 bits, at twice the work
};

// What the panels of such a matrix take.
size_t packed_bytes(const Kernels& kernels, const MatrixSpec& spec);

class Matrix {
public:
    Matrix(std::shared_ptr<Cpu> cpu, Arena& arena, const MatrixSpec& spec);

    void fill(int first_row, const uint8_t* data, size_t bytes, const DataType& type);
    void set_bias(const std::vector<float>& bias);
    void read_row(int row, float* output) const;

    // Before the matrix enters a program.
    void reserve_adapters(int slots, int max_rank);
    // `down` is [rank, columns] and `up` [rows, rank]. A rank of 0 empties the slot.
    void set_adapter(int slot, int rank, const float* down, const float* up);
    int max_adapter_rank() const { return max_adapter_rank_; }
    const Adapter* adapter(int slot) const {
        return size_t(slot) < adapters_.size() ? adapters_[slot].get() : nullptr;
    }

    // All that `fill` makes lies in these bytes, so another process can use them as they are.
    const uint8_t* packed() const { return memory_.get(); }
    size_t packed_size() const { return packed_bytes(cpu_->kernels, spec_); }
    void use_packed(Memory memory) { panels_.data = (memory_ = std::move(memory)).get(); }
    void copy_packed(const uint8_t* data);

    const Cpu& cpu() const { return *cpu_; }
    const MatrixSpec& spec() const { return spec_; }
    const Panels& panels() const { return panels_; }
    const float* bias() const { return bias_.empty() ? nullptr : bias_.data(); }
    int outputs() const { return spec_.gated ? spec_.rows / 2 : spec_.rows; }
    int panel_count() const { return ceil_div(spec_.rows, 2 * cpu_->kernels.lanes); }
    size_t input_bytes() const { return sizes_.input_bytes; }

private:
    int channel_of(int row) const;
    void place();
    void pack(int row, const uint8_t* data, const DataType& type, std::vector<float>& scratch);

    std::shared_ptr<Cpu> cpu_;
    MatrixSpec spec_;
    Memory memory_;
    Panels panels_;
    PanelSizes sizes_;
    std::vector<float> bias_;
    std::vector<std::shared_ptr<Adapter>> adapters_;
    int max_adapter_rank_ = 0;
    bool is_placed_ = false;
};

}  // namespace treadle
