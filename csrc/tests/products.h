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
    constexpr int kRows = 35;
    const int outputs = matrix->outputs(), columns = matrix->spec().columns;
    const Floats input = random_floats(kRows * columns, 0.37f);
    const BufferRef all = multiply(cpu, matrix, input.data(), kRows);
    for (int row = 0; row < kRows; row++) {
        Doubles expected;
        for (int i = 0; i < outputs; i++)
            expected.push_back(dot(&weights[i * columns], &input[row * columns], columns));
        expect_close(all->row(row), expected, tolerance, name);
    }
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 11, 13, 16, 17}) {  // every height of tile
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
                                               {Format::bf16_dot, 5e-3},
                                               {Format::int8, 0.03},
                                               {Format::int4, 0.19}};
    for (const auto& [format, tolerance] : cases) {
        for (const auto& [outputs, columns] : {std::pair{17, 256 + 150}, {133, 37}}) {
            const Floats weights = random_floats(outputs * columns);
            check_product(cpu, matrix_of(cpu, weights, outputs, format), weights, tolerance,
                          "product in format " + std::to_string(int(format)));
        }
    }
}

// Against the weights as they are held, all error is the activations'.
inline void test_fine_input(const CpuRef& cpu) {
    constexpr int kOutputs = 9, kColumns = 320;
    Floats weights = random_floats(kOutputs * kColumns);
    const auto matrix = matrix_of(cpu, weights, kOutputs, Format::int8, Activation::none, false, true);
    for (int row = 0; row < kOutputs; row++) matrix->read_row(row, &weights[row * kColumns]);
    check_product(cpu, matrix, weights, 5e-4, "activations of 16 bits");
}

// Alone, the rows pass a slab. With more threads than panels, they are cut into parts.
inline void test_many_rows(const CpuRef& shared) {
    constexpr int kRows = 301, kColumns = 64;
    const Floats input = random_floats(kRows * kColumns);
    for (const auto& [fine_input, threads] : {std::pair{false, 1}, {true, 1}, {true, 5}}) {
        const auto cpu = std::make_shared<Cpu>(shared->kernels.name, threads);
        const auto matrix = matrix_of(cpu, random_floats(3 * kColumns), 3, Format::int8,
                                      Activation::none, false, fine_input);
        const BufferRef all = multiply(cpu, matrix, input.data(), kRows);
        for (int row : {0, 100, 101, 150, 151, 300})
            expect_same(multiply(cpu, matrix, &input[row * kColumns], 1)->row(0), all->row(row), 3, "slabs");
    }
}

// One row is prepared in parts by both threads, and each of two rows by one.
inline void test_long_rows(const CpuRef& cpu) {
    constexpr int kColumns = 8192 + 300;
    const Floats input = random_floats(2 * kColumns), weights = random_floats(kColumns);
    const auto matrix = matrix_of(cpu, weights, 1, Format::f32);
    const BufferRef both = multiply(cpu, matrix, input.data(), 2);
    expect_close(both->row(0), {dot(weights.data(), input.data(), kColumns)}, 1e-5, "a long row");
    expect_same(multiply(cpu, matrix, input.data(), 1)->row(0), both->row(0), 1, "a long row");
}

// Equal for all kernels that have an integer dot product, whatever their width.
inline uint32_t digest_of_int8_product(const CpuRef& cpu) {
    constexpr int kRows = 33, kOutputs = 35, kColumns = 256 + 192;
    const auto values = [](int count) {
        Floats floats(count);
        for (int i = 0; i < count; i++) floats[i] = int(i * 2654435761u >> 24) - 128;
        return floats;
    };
    const auto matrix = matrix_of(cpu, values(kOutputs * kColumns), kOutputs, Format::int8);
    const BufferRef output = multiply(cpu, matrix, values(kRows * kColumns).data(), kRows);
    uint32_t digest = 0, bits;
    for (int i = 0; i < kRows * kOutputs; i++) {
        std::memcpy(&bits, output->row(i / kOutputs) + i % kOutputs, sizeof bits);
        digest = digest * 31 + bits;
    }
    return digest;
}

// Sums in 16 bits come nearest to overflow when activations are parallel to weights, and pairs
// nearest to saturation when the rotation gathers a group into few values.
inline void test_extreme_products(const CpuRef& cpu) {
    constexpr int kColumns = kBlockColumns, kRows = 5;  // enough rows for matrix instructions
    for (Format format : {Format::int8, Format::int4}) {
        for (int period : {0, 1, 2, 8, 16, 32, 64, 256}) {
            Floats weights = random_floats(kColumns);
            for (int i = 0; i < kColumns && period; i++) weights[i] = i % period == 0 ? 1024 : 0;
            const ops::MatrixRef matrix = matrix_of(cpu, weights, 1, format);
            Floats held(kColumns), input(kRows * kColumns);
            matrix->read_row(0, held.data());
            for (float factor : {1.f, -1.f, 1e-12f, 1e12f}) {
                for (int i = 0; i < kColumns; i++) input[i] = held[i] * factor;
                expect_close(multiply(cpu, matrix, input.data(), kRows)->row(0),
                             {dot(held.data(), input.data(), kColumns)}, 0.03,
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

// Any entries will do, as long as each index has one.
inline void set_random_grids() {
    for (const DataType& type : data_types()) {
        if (!type.grid) continue;
        std::vector<uint16_t> entries(!type.coding.grid ? 2048 : type.name == "iq3_s" ? 512 : 256);
        for (uint16_t& entry : entries) entry = generator() & (type.coding.grid ? 0x7777 : 0xffff);
        set_grid(type.name, entries);
    }
}

inline ops::MatrixRef coded_matrix(const CpuRef& cpu, int rows, int columns,
                                   const std::vector<std::string>& types, bool is_fine) {
    Arena arena;
    return std::make_shared<Matrix>(
        cpu, arena,
        MatrixSpec{rows, columns, Format::coded, coding_for(types), Activation::none, false, is_fine});
}

// Random bytes are valid blocks once their scales are finite.
inline void test_coded_products(const CpuRef& cpu) {
    constexpr int kOutputs = 18, kColumns = 512;
    set_random_grids();
    std::vector<std::pair<std::string, std::string>> cases = {
        {"q4_k", "q6_k"}, {"q4_0", "q8_0"}, {"q6_k", "q8_0"}, {"iq4_xs", "q4_k"}};
    for (const char* name : {"q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "u8_1", "q2_k", "q3_k", "q4_k", "q5_k",
                             "q6_k", "iq4_nl", "iq4_xs", "mxfp4", "q2_0", "iq2_s", "iq3_xxs", "iq3_s"})
        cases.push_back({name, name});
    for (const auto& [even, odd] : cases) {
        const bool is_fine = even != odd;
        const auto matrix = coded_matrix(cpu, kOutputs, kColumns, {even, odd}, is_fine);
        Floats weights(kOutputs * kColumns);
        for (int row = 0; row < kOutputs; row++) {
            const DataType type = data_type(row % 2 ? odd : even);
            std::vector<uint8_t> blocks(type.row_bytes(kColumns));
            for (size_t i = 0; i < blocks.size(); i++) {
                blocks[i] = i % 2 ? (generator() & 0x83) | 0x20 : generator();
                if (even == "mxfp4" && i % type.block_bytes == 0) blocks[i] = 100 + generator() % 3;
            }
            read_floats(cpu->kernels, blocks.data(), type, kColumns, &weights[row * kColumns]);
            matrix->fill(row, blocks.data(), blocks.size(), type);
        }
        check_product(cpu, matrix, weights, is_fine ? 2e-3 : 0.025,
                      "coded product of " + even + " and " + odd);
    }
}

// A corrupt file holds any bytes. Under the sanitizers, this finds a read or a shift out of range.
inline void test_arbitrary_blocks(const CpuRef& cpu) {
    constexpr int kColumns = 256;
    static const int rounds = std::getenv("FUZZ_ROUNDS") ? std::atoi(std::getenv("FUZZ_ROUNDS")) : 1;
    set_random_grids();
    std::vector<std::string> names = {"q4_0/64", "q4_1/128", "q8_0/256", "u8_1/64"};
    for (const DataType& type : data_types()) {
        if (type.is_float()) continue;
        names.emplace_back(type.name);
        if (type.block_values > 32) names.push_back(std::string(type.name) + "/32");
    }
    const Floats input = random_floats(kColumns);
    for (size_t i = 0; i < rounds * names.size(); i++) {
        const std::string &first = names[i % names.size()], &other = names[generator() % names.size()];
        const auto matrix = coded_matrix(cpu, 2, kColumns, {first, i % 2 ? other : first}, false);
        Floats values(kColumns);
        for (int row = 0; row < 2; row++) {
            const DataType type = data_type(row && i % 2 ? other : first);
            std::vector<uint8_t> blocks(type.row_bytes(kColumns));
            for (uint8_t& byte : blocks) byte = generator() % 4 ? generator() : 255;
            read_floats(cpu->kernels, blocks.data(), type, kColumns, values.data());
            matrix->fill(row, blocks.data(), blocks.size(), type);
        }
        matrix->read_row(1, values.data());
        expect(multiply(cpu, matrix, input.data(), 1)->width == 2, "a product of arbitrary " + first);
    }
}

// The second row has no adapter, and the gates and the values have ranks of their own.
inline void test_adapters(const CpuRef& cpu) {
    constexpr int kOutputs = 21, kColumns = 37, kRank = 11, kGateRanks = 5;
    const Floats weights = random_floats(2 * kOutputs * kColumns), down = random_floats(kRank * kColumns);
    const Floats input = random_floats(2 * kColumns, 1.f / 32);
    Floats up = random_floats(2 * kOutputs * kRank, 1.f / 32);
    for (size_t i = 0; i < up.size(); i++) up[i] *= (i / kRank < kOutputs) == (i % kRank < kGateRanks);
    const auto matrix = matrix_of(cpu, weights, 2 * kOutputs, Format::bf16, Activation::clamped_swiglu, true);
    matrix->reserve_adapters(2, kRank);
    matrix->set_adapter(1, kRank, down.data(), up.data());
    Program program(cpu, 2);
    const auto output = std::make_shared<Buffer>(2, kOutputs);
    ops::linear(program, Scope::tokens, buffer_of(input.data(), 2, kColumns), matrix, output);
    std::vector<Sequence> sequences(2, tokens(1));
    sequences[0].adapter = 1;
    program.run(sequences, {});
    for (int row = 0; row < 2; row++) {
        const auto sum = [&](int i) {
            double total = dot(&weights[i * kColumns], &input[row * kColumns], kColumns);
            for (int r = 0; row == 0 && r < kRank; r++)
                total += up[i * kRank + r] * dot(&down[r * kColumns], input.data(), kColumns);
            return total;
        };
        Doubles expected;
        for (int i = 0; i < kOutputs; i++) {
            const double gate = std::min(sum(i), 7.0);
            expected.push_back(gate * sigmoid(1.702 * gate) * (std::clamp(sum(kOutputs + i), -7.0, 7.0) + 1));
        }
        expect_close(output->row(row), expected, 1e-5, "an adapter");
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
