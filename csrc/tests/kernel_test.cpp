// The same tests for every instruction set. It needs no Python, so it also runs cross-compiled,
// emulated and under sanitizers: see tests/backends/cpu/test_kernel_builds.py.
#include <algorithm>

#include "runtime/sampler.h"
#include "tests/products.h"
#include "tests/sequences.h"
#include "tests/texts.h"

using namespace treadle;
using namespace treadle::testing;

static void test_rows(const CpuRef& cpu) {
    constexpr int kWidth = 38, kPairs = kWidth / 2;
    const Kernels& kernels = cpu->kernels;
    const Floats x = random_floats(kWidth), weight = random_floats(kWidth),
                 bias = random_floats(kWidth);
    Floats output(kWidth);
    Doubles expected(kWidth);
    for (bool centred : {false, true}) {
        const double mean = centred ? dot(Floats(kWidth, 1).data(), x.data(), kWidth) / kWidth : 0;
        const double spread =
            std::sqrt(dot(x.data(), x.data(), kWidth) / kWidth - mean * mean + 0.01);
        for (int i = 0; i < kWidth; i++)
            expected[i] = (x[i] - mean) / spread * weight[i] + centred * bias[i];
        kernels.normalize(x.data(), weight.data(), centred ? bias.data() : nullptr, 0.01f, kWidth,
                          output.data());
        expect_close(output.data(), expected, 1e-6, "norm");
    }
    output = x;
    kernels.soft_cap(output.data(), 1.5f, kWidth);
    for (int i = 0; i < kWidth; i++) expected[i] = 1.5 * std::tanh(x[i] / 1.5);
    expect_close(output.data(), expected, 1e-6, "soft cap");
    output = x;
    kernels.rotate_head(output.data(), weight.data(), bias.data(), kPairs);
    for (int i = 0; i < kPairs; i++) {
        expected[i] = x[i] * weight[i] - x[kPairs + i] * bias[i];
        expected[kPairs + i] = x[kPairs + i] * weight[i] + x[i] * bias[i];
    }
    expect_close(output.data(), expected, 1e-6, "RoPE");
}

static void test_sampler(const CpuRef& cpu) {
    constexpr int kVocabulary = 1501;
    Floats logits = random_floats(2 * kVocabulary);
    logits[kVocabulary - 1] = 9, logits[700] = 8.5f, logits[2 * kVocabulary - 1] = NAN;
    double total = 0;
    for (int i = 0; i < kVocabulary; i++) total += std::exp(logits[i]);
    SamplingRules rules;
    rules.temperature = 1, rules.top_p = 0.6f, rules.logprobs = true, rules.top_logprobs = 2;
    const BufferRef buffer = buffer_of(logits.data(), 2, kVocabulary);
    int second_best = 0;
    for (int position = 0; position < 100; position++) {
        const Draw draw = {&rules, position, -1, {}, {}};
        const std::vector<Drawn> drawn = sample(*cpu, *buffer, {draw, draw});
        const int token = drawn[0].token_id;
        expect(token == 700 || token == kVocabulary - 1, "the nucleus");
        expect_close(&drawn[0].logprob, {logits[token] - std::log(total)}, 1e-5, "a logprob");
        expect(drawn[0].top[1].first == 700 && drawn[1].token_id == -1,
               "top tokens, and a NaN row");
        second_best += token == 700;
    }
    expect(second_best > 22 && second_best < 54, "about 38 of 100 draws take the second token");
}

int main() {
    for (const Kernels* kernels : instruction_sets().usable) {
        const auto cpu = std::make_shared<Cpu>(kernels->name, 2);
        const int failures_before = failures;
        comparisons = 0;
        for (auto test : {test_products, test_fine_input, test_many_rows, test_long_rows,
                          test_extreme_products, test_coded_products, test_arbitrary_blocks, test_adapters,
                          test_activations, test_experts, test_attention, test_delta_net, test_rows,
                          test_extreme_attention, test_text_attention, test_pooling, test_exact_gelu,
                          test_sampler}) {
            generator.seed(1);  // the same data for every instruction set
            test(cpu);
        }
        std::printf("%s: %d of %d checks failed; int8 digest %08x\n", kernels->name,
                    failures - failures_before, comparisons, digest_of_int8_product(cpu));
    }
    return failures > 0;
}
