// Tests of the ops on whole texts: true to a plain reference, and the same in any batch.
#pragma once

#include "tests/support.h"

namespace treadle::testing {

inline void check_text_attention(const CpuRef& cpu, ops::TextAttentionSpec spec) {
    constexpr int kLengths[] = {1, 17, 131}, kTokens = 149;
    const int dim = spec.head_dim, heads = spec.query_heads, width = (heads + 2 * spec.kv_heads) * dim;
    const int biases = spec.distance_biases.size() / heads;
    const Floats input = random_floats(kTokens * width);
    const BufferRef in = buffer_of(input.data(), kTokens, width);
    const auto out = std::make_shared<Buffer>(kTokens, heads * dim);
    Program program(cpu, kTokens);
    ops::text_attention(program, in, nullptr, spec, out);
    program.run({tokens(kLengths[0]), tokens(kLengths[1]), tokens(kLengths[2])}, {});
    int first = 0;
    for (int length : kLengths) {
        for (int token : {0, length / 2, length - 1}) {
            for (int head = 0; head < heads; head++) {
                Doubles expected(dim);
                double total = 0;
                for (int other = std::max(token - spec.behind, 0); other < length && other - token <= spec.ahead; other++) {
                    const float* key = in->row(first + other) + (heads + head / (heads / spec.kv_heads)) * dim;
                    double score = spec.scale * dot(in->row(first + token) + head * dim, key, dim);
                    if (biases)
                        score += spec.distance_biases[head * biases + std::clamp(biases / 2 + token - other, 0, biases - 1)];
                    for (int d = 0; d < dim; d++) expected[d] += std::exp(score) * key[spec.kv_heads * dim + d];
                    total += std::exp(score);
                }
                for (double& value : expected) value /= total;
                expect_close(out->row(first + token) + head * dim, expected, 1e-5, "text attention");
            }
        }
        first += length;
    }
    const Floats last(out->row(kTokens - 1), out->row(kTokens - 1) + out->width);
    for (int row = 0; row < 131; row++) std::copy_n(&input[(18 + row) * width], width, in->row(row));
    program.run({tokens(131)}, {});
    expect_same(out->row(130), last.data(), out->width, "a text alone");
}

inline void test_text_attention(const CpuRef& cpu) {
    check_text_attention(cpu, {2, 2, 32, 1 << 20, 1 << 20, 0.2f, {}, {}, {}, random_floats(2 * 21)});
    check_text_attention(cpu, {4, 2, 13, 9, 9, 0.3f, {}, {}, {}, {}});
    check_text_attention(cpu, {1, 1, 5, 1 << 20, 0, 0.5f, {}, {}, {}, {}});
}

inline void test_pooling(const CpuRef& cpu) {
    using Mode = ops::PoolingMode;
    const Floats input = {9, 9, 1, -8, 3, -2, 5, -5};
    const BufferRef in = buffer_of(input.data(), 4, 2);
    const auto out = std::make_shared<Buffer>(4, 10);
    Program program(cpu, 4);
    ops::pool(program, in, {Mode::cls, Mode::lasttoken, Mode::max, Mode::mean, Mode::weightedmean}, out);
    Sequence text = tokens(3);
    text.first_pooled = 1;
    program.run({tokens(1), text}, {3});
    expect_close(out->row(0), {3, -2, 5, -5, 5, -2, 4, -3.5, 4.2, -3.8}, 1e-6, "pooling");
}

inline void test_exact_gelu(const CpuRef& cpu) {
    const float one = 1;
    for (float x : {-1e20f, -7.f, -3.f, -0.4f, 0.f, 0.01f, 1.7f, 5.f, 1e20f}) {
        float found;
        cpu->kernels.gate(&one, &x, Activation::gelu, 1, &found);
        expect(std::abs(found - x * std::erfc(-x / std::sqrt(2.)) / 2) < 1e-6, "GELU");
    }
}

}  // namespace treadle::testing
