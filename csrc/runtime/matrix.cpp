#include "runtime/matrix.h"

#include "runtime/check.h"

namespace treadle {

constexpr int kMaxDimension = 1 << 24;

size_t Source::count() const {
    check(format != Format::int8 && format != Format::int4, "a source must hold floats");
    const size_t size = format == Format::f32 ? 4 : 2;
    check(bytes % size == 0, "a source must hold whole values");
    return bytes / size;
}

std::vector<float> to_floats(const Cpu& cpu, const Source& source) {
    check(source.count() >= 1 && source.count() <= kMaxDimension, "a vector's size is out of range");
    std::vector<float> values(source.count());
    cpu.kernels.widen(source.data, source.format, values.size(), values.data());
    return values;
}

Matrix::Matrix(std::shared_ptr<Cpu> cpu, Arena& arena, int rows, int columns, Format format,
               bool gated)
    : cpu_(std::move(cpu)), rows_(rows), gated_(gated) {
    check(rows >= 1 && rows <= kMaxDimension && columns >= 1 && columns <= kMaxDimension,
          "a matrix's shape is out of range");
    check(!gated || rows % 2 == 0, "a gated matrix needs an even number of rows");
    const size_t panel_bytes = cpu_->kernels.panel_bytes(format, columns);
    memory_ = arena.allocate(panel_count() * panel_bytes);
    panels_ = {memory_.get(), panel_bytes, columns, format};
}

int Matrix::panel_count() const { return ceil_div(rows_, 2 * cpu_->kernels.lanes); }

bool Matrix::is_quantized() const {
    return panels_.format == Format::int8 || panels_.format == Format::int4;
}

int Matrix::channel_of(int row) const {
    if (!gated_) return row;
    const int lanes = cpu_->kernels.lanes, output = row % outputs(), side = row / outputs();
    return (output / lanes * 2 + side) * lanes + output % lanes;
}

void Matrix::fill(int first_row, const Source& source) {
    check(is_quantized() || source.format == panels_.format, "the source has another format");
    check(source.count() % columns() == 0, "the source must hold whole rows");
    const size_t rows = source.count() / columns();
    check(first_row >= 0 && first_row + rows <= size_t(rows_), "the rows are outside the matrix");
    constexpr int kTaskRows = 2 * kMaxLanes;
    cpu_->pool.for_each(ceil_div(rows, kTaskRows), [&](size_t task, int) {
        for (size_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); row++) {
            const auto* values = static_cast<const uint8_t*>(source.data) + source.bytes / rows * row;
            cpu_->kernels.pack_row(panels_, channel_of(first_row + row), values, source.format);
        }
    });
}

void Matrix::fill_bias(int first_row, const Source& source) {
    const std::vector<float> values = to_floats(*cpu_, source);
    check(first_row >= 0 && first_row + values.size() <= size_t(rows_),
          "the bias is outside the matrix");
    bias_.resize(panel_count() * 2 * cpu_->kernels.lanes);
    for (size_t i = 0; i < values.size(); i++) bias_[channel_of(first_row + i)] = values[i];
}

void Matrix::read_row(int row, float* output) const {
    cpu_->kernels.unpack_row(panels_, channel_of(row), output);
}

Product Matrix::product() const {
    Product product = {};
    product.weights = panels_;
    product.bias = bias_.empty() ? nullptr : bias_.data();
    product.gated = gated_;
    return product;
}

}  // namespace treadle
