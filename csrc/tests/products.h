// Tests of the matrix products, against sums in double precision.
#pragma once

#include "tests/support.h"

namespace treadle::testing {

inline BufferRef multiply(const CpuRef& cpu, const ops::MatrixRef& matrix, const float* input,
                          int rows) {
    Program program(cpu, rows);
    auto output = std::make_shared<Buffer>(rows, matrix->outputs());
    ops::linear(program, Scope::tokens, buffer_of(input, rows, matrix->spec().columns), matrix,
                output);
    program.run({tokens(rows)}, {});
    return output;
}

// Close to the true product, and the same bits for any number of rows.
inline void check_product(const CpuRef& cpu, const ops::MatrixRef& matrix, const Floats& weights,
                          double tolerance, const std::string& name) {
    constexpr int kRows = 19;
    const int outputs = matrix->outputs(), columns = matrix->spec().columns;
    const Floats input = random_floats(kRows * columns, 0.37f);
    const BufferRef all = multiply(cpu, matrix, input.data(), kRows);
    for (int row = 0; row < kRows; row++) {
        Doubles expected;
        for (int i = 0; i < outputs; i++)
            expected.push_back(dot(&weights[i * columns], &input[row * columns], columns));
        expect_close(all->row(row), expected, tolerance, name);
    }
    for (int rows = 1; rows <= 13; rows++) {  // one past the tallest tile
        const BufferRef some = multiply(cpu, matrix, &input[(kRows - rows) * columns], rows);
        for (int row = 0; row < rows; row++)
            expect_same(some->row(row), all->row(kRows - rows + row), outputs, name);
    }
    Floats last(columns);
    matrix->read_row(outputs - 1, last.data());
    expect_close(last.data(), Doubles(weights.end() - columns, weights.end()), tolerance,
                 name + " row");
}

inline void test_products(const CpuRef& cpu) {
    const std::pair<Format, double> cases[] = {{Format::f32, 1e-5},
                                               {Format::f16, 1e-5},
                                               {Format::bf16, 1e-5},
                                               {Format::int8, 0.02},
                                               {Format::int4, 0.17}};
    for (const auto& [format, tolerance] : cases) {
        for (const auto& [outputs, columns] : {std::pair{45, 150}, {64, 128}, {33, 37}}) {
            const Floats weights = random_floats(outputs * columns);
            check_product(cpu, matrix_of(cpu, weights, outputs, format), weights, tolerance,
                          "product in format " + std::to_string(int(format)));
        }
    }
    const Floats weights = random_floats(35 * 96);
    check_product(cpu, matrix_of(cpu, weights, 35, Format::coded), weights, 0.01,
                  "floats coded in 8 bits");
}

// Sums in 16 bits come nearest to overflow when activations are parallel to weights, and pairs
// nearest to saturation when the rotation gathers a group into few values.
inline void test_extreme_products(const CpuRef& cpu) {
    for (Format format : {Format::int8, Format::int4}) {
        for (int period : {0, 1, 2, 8, 16, 32, 64}) {
            Floats weights = random_floats(64);
            for (int i = 0; i < 64 && period; i++) weights[i] = i % period == 0 ? 1024 : 0;
            const ops::MatrixRef matrix = matrix_of(cpu, weights, 1, format);
            Floats held(64), input(64);
            matrix->read_row(0, held.data());
            for (float factor : {1.f, -1.f, 1e-12f, 1e12f}) {
                for (int i = 0; i < 64; i++) input[i] = held[i] * factor;
                expect_close(multiply(cpu, matrix, input.data(), 1)->row(0),
                             {dot(held.data(), input.data(), 64)}, 0.03,
                             "parallel vectors of period " + std::to_string(period));
            }
        }
        const ops::MatrixRef matrix = matrix_of(cpu, random_floats(70), 1, format);
        Floats input(140, 0);
        input[3] = NAN;
        const BufferRef output = multiply(cpu, matrix, input.data(), 2);
        expect(std::isnan(*output->row(0)) && *output->row(1) == 0, "a NaN stays in its own row");
    }
}

// Random bytes are valid blocks once their f16 scales are finite.
inline void test_coded_products(const CpuRef& cpu) {
    constexpr int kOutputs = 36, kColumns = 256;
    const std::pair<std::string, std::string> cases[] = {
        {"q4_0", "q4_0"}, {"q4_1", "q4_1"}, {"q5_0", "q5_0"}, {"q5_1", "q5_1"},
        {"q8_0", "q8_0"}, {"q2_k", "q2_k"}, {"q3_k", "q3_k"}, {"q4_k", "q4_k"},
        {"q5_k", "q5_k"}, {"q6_k", "q6_k"}, {"q4_k", "q6_k"}, {"q4_0", "q8_0"}};
    for (const auto& [even, odd] : cases) {
        Arena arena;
        const Coding coding = coding_for({even, odd});
        auto matrix = std::make_shared<Matrix>(
            cpu, arena,
            MatrixSpec{kOutputs, kColumns, Format::coded, coding, Activation::none, false});
        Floats weights(kOutputs * kColumns);
        for (int row = 0; row < kOutputs; row++) {
            const DataType& type = data_type(row % 2 ? odd : even);
            std::vector<uint8_t> blocks(type.row_bytes(kColumns));
            for (size_t i = 0; i < blocks.size(); i++)
                blocks[i] = i % 2 ? (generator() & 0x83) | 0x20 : generator();
            read_floats(cpu->kernels, blocks.data(), type, kColumns, &weights[row * kColumns]);
            matrix->fill(row, blocks.data(), blocks.size(), type);
        }
        check_product(cpu, matrix, weights, 2e-3, "coded product of " + even + " and " + odd);
    }
}

inline void test_activations(const CpuRef& cpu) {
    constexpr int kOutputs = 21, kColumns = 40;
    const Floats weights = random_floats(2 * kOutputs * kColumns),
                 bias = random_floats(2 * kOutputs);
    const Floats input = random_floats(kColumns, 1.f / 32);
    const auto plain = [&](int i) {
        return dot(&weights[i * kColumns], input.data(), kColumns) + bias[i];
    };
    const auto gelu = [](double x) {
        return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    };
    for (bool gated : {false, true}) {
        const ops::MatrixRef matrix =
            matrix_of(cpu, weights, 2 * kOutputs, Format::bf16,
                      gated ? Activation::silu : Activation::gelu_tanh, gated);
        matrix->set_bias(bias);
        Doubles expected;
        for (int i = 0; i < matrix->outputs(); i++) {
            expected.push_back(gated ? plain(i) * sigmoid(plain(i)) * plain(kOutputs + i)
                                     : gelu(plain(i)));
        }
        expect_close(multiply(cpu, matrix, input.data(), 1)->row(0), expected, 1e-5, "activation");
    }
}

inline void test_experts(const CpuRef& cpu) {
    constexpr int kRows = 11, kWidth = 70, kInner = 19, kExperts = 5;
    const Floats input = random_floats(kRows * kWidth, 1.f / 64);
    Floats scores = random_floats(kRows * kExperts);
    for (size_t i = 0; i < scores.size(); i++) scores[i] += i % kExperts * 0.01f;  // no ties
    for (const auto& [format, tolerance] : {std::pair{Format::bf16, 1e-5}, {Format::int8, 0.05}}) {
        ops::MoeSpec spec = {{}, {}, 2, true, {}};
        std::vector<Floats> ups, downs;
        for (int i = 0; i < kExperts; i++) {
            ups.push_back(random_floats(2 * kInner * kWidth)),
                downs.push_back(random_floats(kWidth * kInner));
            spec.gate_ups.push_back(
                matrix_of(cpu, ups[i], 2 * kInner, format, Activation::silu, true));
            spec.downs.push_back(matrix_of(cpu, downs[i], kWidth, format));
        }
        const auto run = [&](int first, int rows) {
            Program program(cpu, rows);
            auto output = std::make_shared<Buffer>(rows, kWidth);
            ops::moe(program, Scope::tokens, buffer_of(&input[first * kWidth], rows, kWidth),
                     buffer_of(&scores[first * kExperts], rows, kExperts), spec, output);
            program.run({tokens(rows)}, {});
            return output;
        };
        const BufferRef all = run(0, kRows);
        for (int row = 0; row < kRows; row++) {
            const float *x = &input[row * kWidth], *own = &scores[row * kExperts];
            int order[kExperts] = {0, 1, 2, 3, 4};
            std::sort(order, order + kExperts, [&](int a, int b) { return own[a] > own[b]; });
            Doubles expected(kWidth), hidden(kInner);
            for (int rank = 0; rank < 2; rank++) {
                const int expert = order[rank];
                for (int i = 0; i < kInner; i++) {
                    const double gate = dot(&ups[expert][i * kWidth], x, kWidth);
                    hidden[i] =
                        gate * sigmoid(gate) * dot(&ups[expert][(kInner + i) * kWidth], x, kWidth);
                }
                const double share = sigmoid(own[expert] - own[order[1 - rank]]);
                for (int i = 0; i < kWidth; i++)
                    expected[i] += share * dot(hidden.data(), &downs[expert][i * kInner], kInner);
            }
            expect_close(all->row(row), expected, tolerance, "experts");
            expect_same(run(row, 1)->row(0), all->row(row), kWidth, "experts alone");
        }
    }
}

}  // namespace treadle::testing
