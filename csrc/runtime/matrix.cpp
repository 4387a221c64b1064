#include "runtime/matrix.h"

#include "runtime/check.h"

namespace treadle {

Matrix::Matrix(std::shared_ptr<Cpu> cpu, Arena& arena, const MatrixSpec& spec)
    : cpu_(std::move(cpu)), spec_(spec) {
    check(spec.rows >= 1 && spec.rows <= 1 << 24 && spec.columns >= 1 && spec.columns <= 1 << 24,
          "a matrix's shape is out of range");
    check(!spec.gated || (spec.rows % 2 == 0 && spec.activation != Activation::none),
          "a gated matrix needs an even number of rows and an activation");
    panels_.columns = spec.columns;
    panels_.format = spec.format;
    if (spec.format == Format::coded) {
        check(spec.columns % kCodedSize == 0, "a row must hold whole blocks");
        panels_.coding = coding_for(spec.block_types);
    }
    panels_.panel_bytes = cpu_->kernels.panel_bytes(panels_);
    memory_ = arena.allocate(panel_count() * panels_.panel_bytes);
    panels_.data = memory_.get();
}

int Matrix::input_groups() const {
    if (spec_.format == Format::coded) return spec_.columns / kCodedSize;
    const bool is_integer = spec_.format == Format::int8 || spec_.format == Format::int4;
    return is_integer ? ceil_div(spec_.columns, kGroupSize) : 0;
}

int Matrix::channel_of(int row) const {
    if (!spec_.gated) return row;
    const int lanes = cpu_->kernels.lanes, output = row % outputs(), side = row / outputs();
    return (output / lanes * 2 + side) * lanes + output % lanes;
}

void Matrix::fill(int first_row, const uint8_t* data, size_t bytes, DataType type) {
    if (spec_.format == Format::coded) {
        const std::vector<DataType>& types = spec_.block_types;
        const DataType held_as = is_float(type) ? DataType::q8_0 : type;
        check(std::count(types.begin(), types.end(), held_as), "the source has another block type");
        check(!is_float(type) || types.size() == 1, "floats cannot join other block types");
    } else if (spec_.format == Format::f16 || spec_.format == Format::bf16) {
        check(is_float(type) && Format(type) == spec_.format, "the source has another float type");
    }
    const size_t stride = row_bytes(type, spec_.columns), rows = bytes / stride;
    check(bytes % stride == 0, "the source must hold whole rows");
    check(first_row >= 0 && first_row + rows <= size_t(spec_.rows),
          "the rows are outside the matrix");
    constexpr int kTaskRows = 2 * kMaxLanes;
    cpu_->pool.for_each(ceil_div(rows, kTaskRows), [&](size_t task, int) {
        std::vector<float> scratch;
        for (size_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); row++) {
            pack(first_row + row, data + row * stride, type, scratch);
        }
    });
}

void Matrix::pack(int row, const uint8_t* data, DataType type, std::vector<float>& scratch) {
    const Kernels& kernels = cpu_->kernels;
    const int channel = channel_of(row);
    if (spec_.format == Format::coded) {
        scratch.resize(spec_.columns);
        if (is_float(type)) read_floats(kernels, data, type, spec_.columns, scratch.data());
        for (int group = 0; group < input_groups(); group++) {
            const CodedGroup values = is_float(type)
                                          ? encode_group(&scratch[group * kCodedSize])
                                          : read_group(kernels, data, type, group, panels_.coding);
            kernels.pack_coded(panels_, channel, group, values);
        }
    } else if (is_float(type) && spec_.format != Format::f32) {
        kernels.pack_row(panels_, channel, data, Format(type));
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

void Matrix::read_row(int row, float* output) const {
    cpu_->kernels.unpack_row(panels_, channel_of(row), output);
}

}  // namespace treadle
