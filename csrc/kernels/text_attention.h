// Attention within a whole text, with no cache.
//
// Each lane holds a query, so no sum crosses lanes, and keys and values are read where they lie.
// A query's result does not depend on its neighbours: a key that it cannot see weighs exactly 0.
#pragma once

#include "kernels/tile.h"

namespace {

constexpr int kQueryVectors = 3;
constexpr int kTextStep = kRegisters >= 32 ? 8 : 4;  // keys, or columns of values, in the registers
constexpr int kTextBlock = 64;                       // keys between two merges

template <int Vectors>
struct QueryLanes {
    Floats queries[kMaxTextHeadDim][Vectors], totals[kMaxTextHeadDim][Vectors];
    Floats weights[kTextBlock][Vectors];  // at first the scores, as base 2 logarithms
    Floats tops[Vectors], sums[Vectors], keeps[Vectors];

    static INLINE float* lanes(Floats* vectors) { return reinterpret_cast<float*>(vectors); }

    __attribute__((noinline)) void score(const TextHead& head, int first_key, int count) {
        for (int first = 0; first < count; first += kTextStep) {
            const float* keys[kTextStep];
            UNROLL for (int i = 0; i < kTextStep; i++)
                keys[i] = head.keys + (first_key + smaller(first + i, count - 1)) * head.stride;
            Floats scores[kTextStep][Vectors] = {};
            size_t d = 0;
            do {
                add_outer_product(
                    scores, [&](int i) INLINED { return keys[i][d]; },
                    [&](int v) INLINED { return queries[d][v]; });
            } while (++d < size_t(head.head_dim));
            for_each_sum<kTextStep, Vectors>([&](int i, int v) INLINED { weights[first + i][v] = scores[i][v]; });
        }
    }

    // `offset` is the first query's position less the first key's.
    INLINE void bias_and_mask(const TextHead& head, int offset, int count) {
        Ints order;
        UNROLL for (int i = 0; i < kLanes; i++) order[i] = i;
        const bool sees_all = offset + Vectors * kLanes <= head.behind && count - offset <= head.ahead;
        for (int key = 0; key < count && (head.biases || !sees_all); key++) {
            UNROLL for (int v = 0; v < Vectors; v++) {
                const int distance = offset + v * kLanes - key;
                Floats& x = weights[key][v];
                if (head.biases) x += load(head.biases + distance);
                if (sees_all) continue;
                x = order <= head.behind - distance ? x : splat(-kInfinity);
                x = order >= -head.ahead - distance ? x : splat(-kInfinity);
            }
        }
    }

    INLINE void weigh(int count) {
        Floats top[Vectors], sum[Vectors] = {};
        UNROLL for (int v = 0; v < Vectors; v++) top[v] = tops[v];
        for (int key = 0; key < count; key++) {
            UNROLL for (int v = 0; v < Vectors; v++) top[v] = larger(top[v], weights[key][v]);
        }
        for (int key = 0; key < count; key++) {
            UNROLL for (int v = 0; v < Vectors; v++)
                sum[v] += weights[key][v] = power_of_two(weights[key][v] - top[v]);
        }
        UNROLL for (int v = 0; v < Vectors; v++) {
            keeps[v] = power_of_two(tops[v] - top[v]), tops[v] = top[v];
            sums[v] = multiply_add(sums[v], keeps[v], sum[v]);
        }
    }

    // The last step may read past the head, into sums that nothing uses.
    __attribute__((noinline)) void mix(const TextHead& head, int first_key, int count, bool is_first) {
        for (int d = 0; d < head.head_dim; d += kTextStep) {
            Floats mixed[kTextStep][Vectors];
            for_each_sum<kTextStep, Vectors>([&](int i, int v) INLINED {
                mixed[i][v] = is_first ? Floats{} : totals[d + i][v] * keeps[v];
            });
            const float* values = head.values + first_key * head.stride + d;
            int key = 0;
            do {
                add_outer_product(
                    mixed, [&](int i) INLINED { return values[i]; },
                    [&](int v) INLINED { return weights[key][v]; });
            } while (values += head.stride, ++key < count);
            for_each_sum<kTextStep, Vectors>([&](int i, int v) INLINED { totals[d + i][v] = mixed[i][v]; });
        }
    }

    INLINE void attend(const TextHead& head, int first, int count) {
        const int width = head.head_dim;
        for (int row = 0; row < Vectors * kLanes; row++) {
            const float* query = head.queries + (first + smaller(row, count - 1)) * head.stride;
            for (int d = 0; d < width; d++) lanes(queries[d])[row] = query[d];
        }
        for (int d = 0; d < width; d++) {
            UNROLL for (int v = 0; v < Vectors; v++) queries[d][v] *= head.scale * kLog2E;
        }
        UNROLL for (int v = 0; v < Vectors; v++) tops[v] = splat(-3e38f), sums[v] = Floats{};
        const int start = larger(first - head.behind, 0) / kTextBlock * kTextBlock;
        const int end = smaller(first + count + head.ahead, head.length);
        for (int key = start; key < end; key += kTextBlock) {
            const int keys = smaller(kTextBlock, end - key);
            score(head, key, keys);
            bias_and_mask(head, first - key, keys);
            weigh(keys);
            mix(head, key, keys, key == start);
        }
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Floats inverse = 1.f / sums[v];
            for (int d = 0; d < width; d++) totals[d][v] *= inverse;
        }
        for (int row = 0; row < count; row++) {
            float* output = head.output + (first + row) * head.output_stride;
            for (int d = 0; d < width; d++) output[d] = lanes(totals[d])[row];
        }
    }
};

void attend_text(const TextHead& head, Range queries) {
    for (int first = queries.first; first < queries.end; first += kQueryVectors * kLanes) {
        const int count = smaller(kQueryVectors * kLanes, queries.end - first);
        with_constant<kQueryVectors>(ceil_div(count, kLanes), [&](auto vectors) {
            QueryLanes<vectors.value> tile;
            tile.attend(head, first, count);
        });
    }
}

}  // namespace
