#include "runtime/matrix.h"

#include <utility>

#include "runtime/check.h"

namespace treadle {

static Panels empty_panels(const MatrixSpec& spec) {
    check(spec.rows >= 1 && spec.rows <= 1 << 24 && spec.columns >= 1 && spec.columns <= 1 << 24,
          "a matrix's shape is out of range");
    check(!spec.gated || (spec.rows % 2 == 0 && spec.activation != Activation::none),
          "a gated matrix needs an even number of rows and an activation");
    check(spec.format != Format::coded || spec.columns % kCodedSize == 0,
          "a row must hold whole blocks");
    const bool is_integer = spec.format >= Format::int8;
    return {nullptr, 0, spec.columns, spec.format, spec.coding, 1 + (is_integer && spec.fine_input)};
}

size_t packed_bytes(const Kernels& kernels, const MatrixSpec& spec) {
    const size_t panel_bytes = kernels.panel_sizes(empty_panels(spec)).bytes;
    return Arena::rounded(ceil_div(spec.rows, 2 * kernels.lanes) * panel_bytes);
}

Matrix::Matrix(std::shared_ptr<Cpu> cpu, Arena& arena, const MatrixSpec& spec)
    : cpu_(std::move(cpu)),
      spec_(spec),
      memory_(cpu_->allocate_weights(arena, packed_bytes(cpu_->kernels, spec))),
      panels_(empty_panels(spec)),
      sizes_(cpu_->kernels.panel_sizes(panels_)) {
    panels_.data = memory_.get();
    panels_.panel_bytes = sizes_.bytes;
}

int Matrix::channel_of(int row) const {
    if (!spec_.gated) return row;
    const int lanes = cpu_->kernels.lanes, output = row % outputs(), side = row / outputs();
    return (output / lanes * 2 + side) * lanes + output % lanes;
}

void Matrix::fill(int first_row, const uint8_t* data, size_t bytes, const DataType& type) {
    if (spec_.format == Format::coded) {
        check(!type.is_float() && common_coding(spec_.coding, type.coding) == spec_.coding,
              "the matrix cannot hold the source's type");
    } else if (spec_.format == Format::f16 || spec_.format == Format::bf16) {
        check(type.format == spec_.format, "the source has another float type");
    }
    const size_t stride = type.row_bytes(spec_.columns), rows = bytes / stride;
    check(bytes % stride == 0, "the source must hold whole rows");
    check(first_row >= 0 && first_row + rows <= size_t(spec_.rows),
          "the rows are outside the matrix");
    place();
    constexpr int kTaskRows = 2 * kMaxLanes;
    cpu_->pool.for_each(ceil_div(rows, kTaskRows), [&](size_t task, int) {
        std::vector<float> scratch;
        for (size_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); row++) {
            pack(first_row + row, data + row * stride, type, scratch);
        }
    });
}

void Matrix::copy_packed(const uint8_t* data) {
    place();
    constexpr size_t kTask = 256 << 10;
    const size_t size = packed_size();
    cpu_->pool.for_each((size + kTask - 1) / kTask, [&](size_t task, int) {
        const size_t at = task * kTask;
        std::copy_n(data + at, std::min(kTask, size - at), memory_.get() + at);
    });
}

// Not when it is made: a matrix that will use mapped bytes must take no memory.
void Matrix::place() {
    if (!std::exchange(is_placed_, true)) cpu_->place(memory_.get(), packed_size());
}

void Matrix::pack(int row, const uint8_t* data, const DataType& type,
                  std::vector<float>& scratch) {
    const Kernels& kernels = cpu_->kernels;
    const int channel = channel_of(row);
    if (spec_.format == Format::coded) {
        for (int group = 0; group < spec_.columns / kCodedSize; group++) {
            const CodedGroup values = read_group(kernels, data, type, group, panels_.coding);
            kernels.pack_coded(panels_, channel, group, values);
        }
    } else if (type.is_float() && spec_.format != Format::f32) {
        kernels.pack_row(panels_, channel, data, type.format);
    } else {
        scratch.resize(spec_.columns);
        read_floats(kernels, data, type, spec_.columns, scratch.data());
        kernels.pack_row(panels_, channel, scratch.data(), Format::f32);
    }
}

void Matrix::set_bias(const std::vector<float>& bias) {
    check(bias.size() == size_t(spec_.rows), "a bias needs one value per row");
    bias_.resize(panel_count() * 2 * cpu_->kernels.lanes);
    for (int row = 0; row < spec_.rows; row++) bias_[channel_of(row)] = bias[row];
}

void Matrix::reserve_adapters(int slots, int max_rank) {
    check(slots >= 1 && slots <= 1 << 16 && max_rank >= 1 && max_rank <= 1 << 15,
          "the adapters' number or rank is out of range");
    adapters_.resize(slots);
    max_adapter_rank_ = ceil_div(max_rank, kRankUnit) * kRankUnit;
}

void Matrix::set_adapter(int slot, int rank, const float* down, const float* up) {
    check(size_t(slot) < adapters_.size() && rank >= 0 && rank <= max_adapter_rank_,
          "no room was reserved for this adapter");
    adapters_[slot] = nullptr;
    if (rank == 0) return;
    std::vector<const float*> channels(panel_count() * 2 * cpu_->kernels.lanes);
    for (int row = 0; row < spec_.rows; row++) channels[channel_of(row)] = up + size_t(row) * rank;
    adapters_[slot] = std::make_shared<Adapter>(cpu_->kernels, rank, spec_.columns, down, channels);
}

void Matrix::read_row(int row, float* output) const {
    cpu_->kernels.unpack_row(panels_, channel_of(row), output);
}

}  // namespace treadle
