// Tests of the ops that keep a cache: true to a plain reference, and the same for any chunking.
#pragma once

#include "tests/support.h"

namespace treadle::testing {

// Runs `input` through a recorded op, `chunk` tokens at a time.
inline Floats run_in_chunks(Program& program, const Floats& input, const Buffer& in,
                            const Buffer& out, int chunk,
                            const std::function<Sequence(int count, int start)>& sequence_at) {
    const int total = input.size() / in.width;
    Floats results;
    for (int start = 0; start < total; start += chunk) {
        const int count = std::min(chunk, total - start);
        for (int row = 0; row < count; row++)
            std::copy_n(&input[(start + row) * in.width], in.width, in.row(row));
        program.run({sequence_at(count, start)}, {});
        for (int row = 0; row < count; row++)
            results.insert(results.end(), out.row(row), out.row(row) + out.width);
    }
    return results;
}

constexpr KvFormat kKvFormats[] = {KvFormat::float16, KvFormat::int16, KvFormat::int8};

// The share of a result by which a format may be off.
inline double loss_of(KvFormat format) {
    return format == KvFormat::float16 ? 1e-5 : format == KvFormat::int16 ? 2e-3 : 6e-2;
}

inline void check_attention(const CpuRef& cpu, KvFormat format, int heads, int kv_heads, int dim,
                            int window) {
    constexpr int kTokens = 275, kPages = 24;
    const int width = (heads + 2 * kv_heads) * dim;
    const Floats input = random_floats(kTokens * width);
    const float scale = 1 / std::sqrt(dim);
    auto cache = std::make_shared<KvCache>(kPages, std::vector{KvShape{kv_heads, dim}}, format);
    auto in = std::make_shared<Buffer>(kTokens, width),
         out = std::make_shared<Buffer>(kTokens, heads * dim);
    Program program(cpu, kTokens);
    const Floats sinks = random_floats(heads > 2 ? heads : 0, 0.25f);
    ops::attention(program, in, nullptr,
                   {cache, 0, window, true, heads, scale, {}, {}, {}, false, sinks}, out);
    const auto sequence_at = [&](int count, int start) {
        std::vector<int> pages;
        for (int i = 0; i < 18; i++)
            pages.push_back(window && (i + 1) * kPageSize <= start - window + 1 ? -1 : i * 7 % 18);
        return tokens(count, start, pages);
    };
    const Floats whole = run_in_chunks(program, input, *in, *out, kTokens, sequence_at);

    for (int token : {0, 1, 16, 127, 128, 200, kTokens - 1}) {
        for (int head = 0; head < heads; head++) {
            const int key_at = (heads + head / (heads / kv_heads)) * dim;
            Doubles expected(dim);
            double total = sinks.empty() ? 0 : std::exp(sinks[head]);
            for (int other = window ? std::max(token - window + 1, 0) : 0; other <= token;
                 other++) {
                const float* key = &input[other * width + key_at];
                const double weight =
                    std::exp(scale * dot(&input[token * width + head * dim], key, dim));
                for (int d = 0; d < dim; d++) expected[d] += weight * key[kv_heads * dim + d];
                total += weight;
            }
            for (double& value : expected) value /= total;
            expect_close(&whole[(token * heads + head) * dim], expected, loss_of(format),
                         "attention");
        }
    }
    for (int chunk : {1, 37}) {
        // What an earlier request left in the pages must not count, however large it is.
        const Floats stale = random_floats(2 * dim, chunk == 1 ? 1e30f : 1e-30f);
        for (int slot = 0; slot < kv_heads * kPages * kPageSize; slot++) {
            uint8_t* page =
                cache->page(cache->layer(0), slot / kPageSize / kPages, slot / kPageSize % kPages);
            cpu->kernels.attention[int(format)].store_head(&stale[0], &stale[dim], dim,
                                                           slot % kPageSize, page);
        }
        const Floats chunked = run_in_chunks(program, input, *in, *out, chunk, sequence_at);
        expect_same(chunked.data(), whole.data(), whole.size(), "attention in chunks");
    }

    // Two requests that share all pages but their last.
    std::vector<Sequence> twins(2, sequence_at(3, kTokens - 3));
    twins[1].pages[17] = twins[1].window_pages[17] = kPages - 1;
    for (int row = 0; row < 6; row++)
        std::copy_n(&input[(kTokens - 3 + row % 3) * width], width, in->row(row));
    program.run(twins, {});
    for (int row = 0; row < 6; row++) {
        expect_same(out->row(row), &whole[(kTokens - 3 + row % 3) * out->width], out->width,
                    "a shared prefix");
    }
}

inline void test_attention(const CpuRef& cpu) {
    for (KvFormat format : kKvFormats) {
        check_attention(cpu, format, 2, 1, 80, 0);
        check_attention(cpu, format, 2, 2, 22, 40);
        check_attention(cpu, format, 7, 1, 8, 150);
    }
}

// The last token's result, in one head. A row of `input` is a query, a key and a value.
inline Floats attend_to(const CpuRef& cpu, KvFormat format, int dim, const Floats& input) {
    const int count = input.size() / (3 * dim);
    auto cache = std::make_shared<KvCache>(kBlockPages, std::vector{KvShape{1, dim}}, format);
    auto out = std::make_shared<Buffer>(count, dim);
    Program program(cpu, count);
    ops::attention(program, buffer_of(input.data(), count, 3 * dim), nullptr,
                   {cache, 0, 0, true, 1, 1, {}, {}, {}, false}, out);
    program.run({tokens(count, 0, {0, 1, 2, 3, 4, 5, 6, 7})}, {});
    return Floats(out->row(count - 1), out->row(count - 1) + dim);
}

inline void test_extreme_attention(const CpuRef& cpu) {
    constexpr int kDim = 16;
    for (KvFormat format : kKvFormats) {
        const auto check = [&](const Floats& input, const Doubles& expected, const char* what) {
            expect_close(attend_to(cpu, format, kDim, input).data(), expected, loss_of(format),
                         what);
        };
        // A whole block of the largest weights and codes: with one dimension set, after rotation.
        for (int set : {1, kDim}) {
            Floats input(kBlockSize * 3 * kDim);
            for (size_t i = 0; i < input.size(); i++) input[i] = int(i % kDim) < set ? -3e4f : 0;
            check(input, Doubles(input.begin(), input.begin() + kDim), "the largest sums");
        }
        // The query is the first key and the opposite of the second, so overflow would swap them.
        Floats pair(2 * 3 * kDim, 9);
        std::fill_n(&pair[4 * kDim], 2 * kDim, -9);
        check(pair, Doubles(kDim, 9), "the largest scores");
        // A sink has a weight, though its value is nothing.
        Floats sink(2 * 3 * kDim);
        std::fill_n(&sink[5 * kDim], kDim, 500);
        check(sink, Doubles(kDim, 250), "a value of zero");

        Floats broken(3 * kDim), finite = {-65504, 65504, -65504};
        for (int at : {kDim, 2 * kDim}) {
            broken[at] = NAN, broken[at + 1] = INFINITY, broken[at + 2] = -1e9f;
        }
        finite.resize(kDim);
        check(broken, Doubles(finite.begin(), finite.end()), "the cache stays finite");
    }
    const Floats rounded = {1, 5 * 0x1p-24f, -0.333251953125f};
    const Floats input = {0, 0, 0, 0, 0, 0, 1.00048828125f, 3e-7f, -0.333333f};
    expect_same(attend_to(cpu, KvFormat::float16, 3, input).data(), rounded.data(), 3,
                "rounding to f16");
}

inline void test_delta_net(const CpuRef& cpu) {
    constexpr int kTokens = 12, kKey = 10, kValue = 70, kHeads = 2, kTaps = 4;
    constexpr int kMixed = 2 * kKey + kHeads * kValue, kWidth = kMixed + kHeads * (kValue + 2);
    const Floats input = random_floats(kTokens * kWidth), conv = random_floats(kTaps * kMixed);
    const Floats rate = {-0.1f, -0.9f}, bias = {0.3f, -1};
    auto cache =
        std::make_shared<StateCache>(2, std::vector{StateShape{1, kKey, kHeads, kValue, kTaps}});
    auto in = std::make_shared<Buffer>(kTokens, kWidth),
         out = std::make_shared<Buffer>(kTokens, kHeads * kValue);
    Program program(cpu, kTokens);
    ops::delta_net(program, in, {cache, 0, conv, rate, bias, {Floats(kValue, 1), 1e-6f, {}}}, out);
    const auto sequence_at = [](int count, int start) { return tokens(count, start, {}, 1); };
    const Floats whole = run_in_chunks(program, input, *in, *out, kTokens, sequence_at);

    double state[kHeads][kValue][kKey] = {};
    for (int token = 0; token < kTokens; token++) {
        const float* x = &input[token * kWidth];
        Floats mixed(kMixed);
        for (int i = 0; i < kMixed; i++) {
            double sum = 0;
            for (int back = 0; back < kTaps && back <= token; back++)
                sum += conv[(kTaps - 1 - back) * kMixed + i] * x[i - back * kWidth];
            mixed[i] = sum * sigmoid(sum);
        }
        const float *q = &mixed[0], *k = &mixed[kKey];
        const double q_length = std::sqrt((dot(q, q, kKey) + 1e-6) * kKey),
                     k_length = std::sqrt(dot(k, k, kKey) + 1e-6);
        for (int head = 0; head < kHeads; head++) {
            const float* rates = x + kMixed + kHeads * kValue + head;
            const double decay =
                std::exp(rate[head] * std::log1p(std::exp(rates[kHeads] + bias[head])));
            Doubles expected;
            double squares = 0;
            for (int j = 0; j < kValue; j++) {
                double* column = state[head][j];
                const double recalled = decay * dot(column, k, kKey) / k_length;
                const double change =
                    (mixed[2 * kKey + head * kValue + j] - recalled) * sigmoid(rates[0]);
                for (int i = 0; i < kKey; i++)
                    column[i] = column[i] * decay + k[i] / k_length * change;
                expected.push_back(dot(column, q, kKey) / q_length);
                squares += expected[j] * expected[j];
            }
            for (int j = 0; j < kValue; j++) {
                const double gate = x[kMixed + head * kValue + j];
                expected[j] *= gate * sigmoid(gate) / std::sqrt(squares / kValue + 1e-6);
            }
            expect_close(&whole[(token * kHeads + head) * kValue], expected, 1e-4, "DeltaNet");
        }
    }
    for (int chunk : {1, 2, 5}) {
        const Floats chunked = run_in_chunks(program, input, *in, *out, chunk, sequence_at);
        expect_same(chunked.data(), whole.data(), whole.size(), "DeltaNet in chunks");
    }
}

}  // namespace treadle::testing
