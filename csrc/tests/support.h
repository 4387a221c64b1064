// What the kernel tests share: random data, packed matrices and comparisons.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>

#include "ops/ops.h"

namespace treadle::testing {

using CpuRef = std::shared_ptr<Cpu>;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

inline int failures = 0, comparisons = 0;
inline std::mt19937 generator(1);

inline void expect(bool condition, const std::string& what) {
    comparisons++;
    if (!condition && failures++ < 20) std::printf("FAILED: %s\n", what.c_str());
}

// The error's length may be this share of the expected vector's.
inline void expect_close(const float* actual, const Doubles& expected, double share,
                         const std::string& what) {
    double error = 0, size = 0;
    for (size_t i = 0; i < expected.size(); i++) {
        error += std::pow(actual[i] - expected[i], 2), size += std::pow(expected[i], 2);
    }
    expect(error <= share * share * size,
           what + ": off by " + std::to_string(std::sqrt(error / size)));
}

inline void expect_same(const float* a, const float* b, int count, const std::string& what) {
    expect(std::memcmp(a, b, count * sizeof(float)) == 0, what + ": the bits differ");
}

// Eighths of bounded size, which every float format holds exactly.
inline Floats random_floats(size_t count, float unit = 1.f / 8) {
    std::normal_distribution<float> normal(0, 8);
    Floats values(count);
    for (float& value : values) value = std::round(normal(generator)) * unit;
    return values;
}

inline BufferRef buffer_of(const float* values, int rows, int width, int capacity = 0) {
    auto buffer = std::make_shared<Buffer>(std::max(rows, capacity), width);
    for (int row = 0; row < rows; row++) std::copy_n(values + row * width, width, buffer->row(row));
    return buffer;
}

inline std::vector<uint16_t> narrow(const Floats& values, Format format) {
    std::vector<uint16_t> narrowed;
    for (float value : values) {
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        const uint32_t f16 =
            (bits >> 16 & 0x8000) | (value == 0 ? 0 : ((bits & 0x7fffffff) >> 13) - (112 << 10));
        narrowed.push_back(format == Format::f16 ? f16 : bits >> 16);
    }
    return narrowed;
}

inline ops::MatrixRef matrix_of(const CpuRef& cpu, const Floats& values, int rows, Format format,
                                Activation activation = Activation::none, bool gated = false,
                                bool fine_input = false) {
    Arena arena;
    const int columns = values.size() / rows;
    const MatrixSpec spec = {rows, columns, format, {}, activation, gated, fine_input};
    auto matrix = std::make_shared<Matrix>(cpu, arena, spec);
    const std::vector<uint16_t> narrowed = narrow(values, format);
    if (format == Format::f32) {
        matrix->fill(0, reinterpret_cast<const uint8_t*>(values.data()), values.size() * 4,
                     data_type("f32"));
    } else {
        const DataType& type = data_type(format == Format::f16 ? "f16" : "bf16");
        matrix->fill(0, reinterpret_cast<const uint8_t*>(narrowed.data()), values.size() * 2, type);
    }
    return matrix;
}

inline Sequence tokens(int count, int start = 0, std::vector<int> pages = {}, int slot = -1) {
    return {std::vector<int>(count, 0), start, pages, pages, slot};
}

template <class T>
double dot(const T* a, const float* b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += double(a[i]) * b[i];
    return sum;
}

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace treadle::testing
