// How a page holds one head's keys and values, and how queries are made to match.
//
// Attention multiplies a vector from the cache by one broadcast word of 32 bits: a float, two
// numbers of 16 bits or four of 8. So that many neighbours in the sum share a lane:
//
//   scales  [keys, values][slot]           base 2 logarithms in f16; for integers only
//   keys    [dim / depth][slot][depth]
//   values  [slot / depth][dim][depth]
//
// A scale depends on one token and head alone. Whatever a slot holds, or once held, is finite.
#pragma once

#include "kernels/floats.h"
#include "kernels/quantize.h"

namespace {

// The cache holds `Code`s. Queries and softmax weights are rounded to `Operand`s.
template <class CodeType, class OperandType, class SumsType>
struct KvLayout {
    using Code = CodeType;
    using Operand = OperandType;
    using Sums = SumsType;

    static constexpr int kDepth = 4 / sizeof(Operand);
    static constexpr int kLaneBytes = kDepth * sizeof(Code);
    static constexpr bool kIntegers = kDepth > 1, kBytes = kDepth == 4;
    static constexpr int kKeysAt = kIntegers ? 2 * kPageSize * sizeof(uint16_t) : 0;
    // Without a dot product instruction, a score is summed in 16 bits over runs of `kRunWords`, and
    // the softmax weights lose a bit so that two products with values fit 16.
    static constexpr bool kNarrow = kBytes && kNarrowSums;
    // A CPU multiplies bytes as unsigned times signed, and then keys are made unsigned, or as
    // signed times signed, and then the softmax weights are made signed.
    static constexpr int kKeyOffset = kBytes ? kWeightOffset : 0;
    static constexpr int kWeightShift = kBytes && !kNarrow ? 128 - kWeightOffset : 0;
    // A block's sum of weights times values must fit 32 bits: 128 * 4095 * 4095 does.
    static constexpr float kLargestValue = kBytes ? 127 : 4095;
    static constexpr float kLargestWeight = kNarrow ? 127 : kBytes ? 255 : 4095;

    static constexpr int values_at(int width) { return kKeysAt + kPageSize * width * sizeof(Code); }

    static INLINE Sums load_codes(const uint8_t* source) {
        if constexpr (kIntegers) return load<Ints>(source);
        else return load_f16(source);
    }

    static INLINE Sums add_scores(Sums sums, Sums queries, Sums keys) {
        if constexpr (kBytes) return dot_quads(sums, keys, queries);
        else if constexpr (kIntegers) return dot_pairs(sums, keys, queries);
        else return multiply_add(keys, queries, sums);
    }

    static INLINE Sums add_values(Sums sums, Sums weights, Sums values) {
        if constexpr (kNarrow) {
            return dot_pairs(sums, dot_quads(Ints{}, weights, values), splat(0x00010001));
        } else {
            return add_scores(sums, values, weights);
        }
    }
};

using Float16Kv = KvLayout<uint16_t, float, Floats>;
using Int16Kv = KvLayout<int16_t, int16_t, Ints>;
using Int8Kv = KvLayout<int8_t, int8_t, Ints>;

constexpr int kRunWords = 8;

// A Hadamard transform over the largest power of two that divides the width. It keeps dot products,
// is its own inverse, and spreads an outlier, which would otherwise take up the range of 8 bits.
void rotate_evenly(float* x, int width) {
    const int span = width & -width;
    const float scale = 1 / __builtin_sqrtf(span);
    for (int i = 0; i < width; i += kLanes) store(x + i, rotate_lanes(load(x + i) * scale));
    for (int distance = kLanes; distance < span; distance *= 2) {
        for (int i = 0; i < width; i += kLanes) {
            if (i & distance) continue;
            const Floats low = load(x + i), high = load(x + i + distance);
            store(x + i, low + high), store(x + i + distance, low - high);
        }
    }
}

// Copies a head, finite and padded with zeros.
void read_head(const float* head, int head_dim, bool rotated, float* copy) {
    std::memset(copy + padded(head_dim) - kMaxLanes, 0, kMaxLanes * sizeof(float));
    for_each_vector(head_dim, [&](int at, int lanes) INLINED {
        const Floats x = load_first(head + at, lanes);
        store(copy + at, smaller(larger(x, splat(-65504.f)), splat(65504.f)));
    });
    if (rotated) rotate_evenly(copy, padded(head_dim));
}

float top_magnitude(const float* x, int width) {
    Floats top = {};
    for (int i = 0; i < width; i += kLanes) top = larger(top, magnitude(load(x + i)));
    return largest_lane(top);
}

// The low pairs of a run's words go to one sum of 16 bits, and the high pairs to another. Two such
// halves no longer than 181 have a dot product that fits, and rounding adds at most 2 to a length.
float narrow_step(const float* x, int width, bool is_query) {
    typedef float Quad __attribute__((vector_size(16)));
    Quad longest = {};
    for (int first = 0; first < width; first += 4 * kRunWords) {
        Quad squares = {};
        for (int i = first; i < smaller(first + 4 * kRunWords, width); i += 4) {
            squares += load<Quad>(x + i) * load<Quad>(x + i);
        }
        longest = larger(longest, squares + swap_lanes<1>(squares));
    }
    // With the sums of a query's pairs bounded too, two products with unsigned keys never saturate.
    Floats pairs = {};
    for (int i = 0; is_query && i < width; i += kLanes) {
        pairs = larger(pairs, magnitude(load(x + i) + swap_lanes<1>(load(x + i))));
    }
    return larger(__builtin_sqrtf(largest_lane(longest)) / 178.9f, largest_lane(pairs) / 126.9f);
}

// The step in which a key or a query is rounded.
template <class Kv>
INLINE float step_for(const float* x, int width, bool is_query) {
    if constexpr (Kv::kBytes) {
        const float step = top_magnitude(x, width) / 127;
        return Kv::kNarrow ? larger(step, narrow_step(x, width, is_query)) : step;
    } else {
        // Two vectors whose Euclidean lengths fit 16 bits have a dot product that fits 32.
        const auto square = [&](int i, int, Floats sum) { return sum + load(x + i) * load(x + i); };
        return __builtin_sqrtf(sum_row(width, square)) / 32700;
    }
}

// Rounds `x * factor + offset`, and keeps the low bits.
template <class Code>
INLINE void round_head(const float* x, int width, float factor, int offset, Code* __restrict out) {
    for (int i = 0; i < width; i++) {
        const float rounded = x[i] * factor + (kRounder + offset);
        out[i] = load<int32_t>(&rounded);
    }
}

// Rounds in steps of at least `step`, and returns the logarithm of the step that it took.
template <class Code>
INLINE uint16_t encode(const float* x, int width, float step, int offset, Code* codes) {
    uint16_t halves[kLanes];
    // The margin is what rounding to f16 may take away.
    store_f16(halves, splat(__builtin_log2f(larger(step, 0x1p-30f)) + 0.008f));
    round_head(x, width, power_of_two(-load_f16(halves))[0], offset, codes);
    return halves[0];
}

template <class Kv>
void store_head(const float* key, const float* value, int head_dim, int slot, uint8_t* page) {
    using Code = typename Kv::Code;
    constexpr int kDepth = Kv::kDepth;
    const int width = padded(head_dim);
    alignas(64) float x[kMaxHeadDim];
    alignas(64) Code codes[kMaxHeadDim];
    const auto encode_head = [&](const float* head, bool is_key) {
        read_head(head, head_dim, Kv::kBytes, x);
        if constexpr (Kv::kIntegers) {
            const float step = is_key ? step_for<Kv>(x, width, false)
                                      : top_magnitude(x, width) / Kv::kLargestValue;
            store(page + (!is_key * kPageSize + slot) * sizeof(uint16_t),
                  encode(x, width, step, is_key * Kv::kKeyOffset, codes));
        } else {
            for (int i = 0; i < width; i += kLanes) store_f16(codes + i, load(x + i));
        }
    };
    encode_head(key, true);
    Code* keys = reinterpret_cast<Code*>(page + Kv::kKeysAt) + slot * kDepth;
    for (int d = 0; d < width; d += kDepth) {
        std::memcpy(keys + d * kPageSize, codes + d, Kv::kLaneBytes);
    }
    encode_head(value, false);
    Code* values = reinterpret_cast<Code*>(page + Kv::values_at(width)) +
                   slot / kDepth * kDepth * width + slot % kDepth;
    for (int d = 0; d < width; d++) values[d * kDepth] = codes[d];
}

// Scores come out as base 2 logarithms. An integer query's operands are followed, `width` floats
// from their start, by the step that turns its sums into scores. Bytes are also followed at once by
// what each run's sums start from, which cancels the keys' offset.
template <class Kv>
void prepare_query(const float* query, int head_dim, float scale, float* prepared) {
    const int width = padded(head_dim);
    if constexpr (Kv::kIntegers) {
        alignas(64) float x[kMaxHeadDim];
        alignas(64) typename Kv::Operand codes[kMaxHeadDim];
        read_head(query, head_dim, Kv::kBytes, x);
        const float step = larger(step_for<Kv>(x, width, true), 0x1p-40f);
        round_head(x, width, 1 / step, 0, codes);
        std::memcpy(prepared, codes, width * sizeof codes[0]);
        prepared[width] = step * scale * kLog2E;
        const int run = Kv::kNarrow ? 4 * kRunWords : width;
        for (int first = 0; Kv::kBytes && first < width; first += run) {
            int low = 0, high = 0;
            for (int i = first; i < smaller(first + run, width); i += 4) {
                low -= codes[i] + codes[i + 1], high -= codes[i + 2] + codes[i + 3];
            }
            low *= Kv::kKeyOffset, high *= Kv::kKeyOffset;
            const uint32_t start = Kv::kNarrow ? uint16_t(low) | uint32_t(high) << 16 : low + high;
            store(prepared + width / 4 + first / run, start);
        }
    } else {
        std::memset(prepared + width - kMaxLanes, 0, kMaxLanes * sizeof(float));
        for_each_vector(head_dim, [&](int at, int lanes) INLINED {
            store(prepared + at, load_first(query + at, lanes) * (scale * kLog2E));
        });
    }
}

}  // namespace
