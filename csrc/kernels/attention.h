// Attention over one block of an f16 KV cache, and the merging of blocks.
//
// A row's result depends on its own query and visible positions alone. Positions that only other
// rows of its tile can see get a weight of exactly 0, and the cache holds finite values only.
#pragma once

#include "kernels/math.h"

namespace {

// A tile is at least a page wide, and its sums fit in the registers.
constexpr int kAttentionTileRows = kRegisters >= 32 || kLanes >= 8 ? 6 : 3;

template <int Rows>
constexpr int kTileVectors = Rows <= 3 || kRegisters >= 32 ? 4 : 2;

void store_head(const float* key, const float* value, int head_dim, int slot, uint16_t* keys,
                uint16_t* values) {
    const auto finite = [](Floats x) {
        return smaller(larger(x, splat(-65504.f)), splat(65504.f));
    };
    for_each_vector(head_dim, [&](int at, int lanes) {
        store_f16(values + slot * padded(head_dim) + at, finite(load_first(value + at, lanes)));
        uint16_t halves[kLanes];
        store_f16(halves, finite(load_first(key + at, lanes)));
        for (int i = 0; i < lanes; i++) keys[(at + i) * kPageSize + slot] = halves[i];
    });
}

// `Fetch` is set for a block's first tile, which brings in the memory that is needed next.
template <int Rows, bool Fetch>
INLINE void score(const AttentionBlock& block, const float* const* queries, int positions,
                  float (&scores)[Rows][kBlockSize]) {
    constexpr int kVectors = kTileVectors<Rows>;
    for (int first = 0; first < positions; first += kVectors * kLanes) {
        const uint16_t* const* keys = block.keys + first / kPageSize;
        const uint16_t* const* values = block.values + first / kPageSize;
        Floats sums[Rows][kVectors] = {};
        for (size_t d = 0; d < size_t(block.head_dim); d++) {
            add_outer_product(
                sums, [&](int row) { return queries[row][d]; },
                [&](int v) {
                    const int page = v * kLanes / kPageSize, slot = v * kLanes % kPageSize;
                    if (Fetch && slot == 0) __builtin_prefetch(values[page] + d * kPageSize);
                    return load_f16(keys[page] + d * kPageSize + slot);
                });
        }
        UNROLL for (int row = 0; row < Rows; row++) {
            UNROLL for (int v = 0; v < kVectors; v++) {
                store(scores[row] + first + v * kLanes, sums[row][v]);
            }
        }
    }
}

// Turns a row's scores into weights, and notes the top score and the sum of the weights.
INLINE void weigh(float* scores, Range visible, int positions, float scale, float* top_and_sum) {
    const int end = ceil_div(positions, kLanes) * kLanes;
    for (int i = 0; i < visible.first; i++) scores[i] = -kInfinity;
    for (int i = visible.end; i < end; i++) scores[i] = -kInfinity;
    Floats tops = load(scores);
    for (int i = kLanes; i < end; i += kLanes) tops = larger(tops, load(scores + i));
    const float top = largest_lane(tops) * scale;
    Floats sums = {};
    for (int i = 0; i < end; i += kLanes) {
        const Floats weights =
            exponential(multiply_add(load(scores + i), splat(scale), splat(-top)));
        store(scores + i, weights);
        sums += weights;
    }
    top_and_sum[0] = top;
    top_and_sum[1] = sum_lanes(sums);
}

template <int Rows, int Vectors, bool Fetch>
INLINE void mix_values(const AttentionBlock& block, const float (&weights)[Rows][kBlockSize],
                       int positions, int first_dim, float* partials) {
    const size_t stride = padded(block.head_dim);
    Floats sums[Rows][Vectors] = {};
    for (int first = 0; first < positions; first += kPageSize) {
        const uint16_t* value = block.values[first / kPageSize] + first_dim;
        const uint16_t* next = block.next_keys[first / kPageSize] + first_dim * kPageSize;
        const size_t end = smaller(positions, first + kPageSize);
        for (size_t i = first; i < end; i++, value += stride, next += Vectors * kLanes) {
            add_outer_product(
                sums, [&](int row) { return weights[row][i]; },
                [&](int v) {
                    if (Fetch && v * kLanes % 32 == 0) __builtin_prefetch(next + v * kLanes);
                    return load_f16(value + v * kLanes);
                });
        }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
        float* partial = partials + row * (stride + kMaxLanes) + first_dim;
        UNROLL for (int v = 0; v < Vectors; v++) store(partial + v * kLanes, sums[row][v]);
    }
}

template <int Rows, bool Fetch>
__attribute__((noinline)) void attend_tile(const AttentionBlock& block, int first_row, float scale,
                                           float* partials) {
    constexpr int kVectors = kTileVectors<Rows>;
    const int width = padded(block.head_dim), stride = partial_size(block.head_dim);
    const Range* visible = block.visible + first_row;
    partials += first_row * stride;
    int positions = 0;
    for (int row = 0; row < Rows; row++) positions = larger(positions, visible[row].end);

    alignas(64) float scores[Rows][kBlockSize];
    score<Rows, Fetch>(block, block.queries + first_row, positions, scores);
    for (int row = 0; row < Rows; row++) {
        weigh(scores[row], visible[row], positions, scale, partials + row * stride + width);
    }
    int dim = 0;
    for (; dim + kVectors * kLanes <= width; dim += kVectors * kLanes) {
        mix_values<Rows, kVectors, Fetch>(block, scores, positions, dim, partials);
    }
    for (; dim < width; dim += kLanes) {
        mix_values<Rows, 1, Fetch>(block, scores, positions, dim, partials);
    }
}

void attend_block(const AttentionBlock& block, float scale, float* partials) {
    for (int tiles = ceil_div(block.rows, kAttentionTileRows), row = 0; tiles > 0; tiles--) {
        const int height = ceil_div(block.rows - row, tiles);
        with_constant<kAttentionTileRows>(height, [&](auto rows) {
            if (row == 0) attend_tile<rows.value, true>(block, row, scale, partials);
            else attend_tile<rows.value, false>(block, row, scale, partials);
        });
        row += height;
    }
}

void merge_partials(float* total, const float* partial, int rows, int head_dim) {
    const int width = padded(head_dim), stride = partial_size(head_dim);
    for (int row = 0; row < rows; row++, total += stride, partial += stride) {
        const float top = larger(total[width], partial[width]);
        const Floats factors = exponential(Floats{total[width], partial[width]} - top);
        const float keep = factors[0], take = factors[1];
        for (int d = 0; d < width; d += kLanes) {
            store(total + d, multiply_add(load(total + d), splat(keep), load(partial + d) * take));
        }
        total[width] = top;
        total[width + 1] = total[width + 1] * keep + partial[width + 1] * take;
    }
}

void finish_attention(const float* total, int head_dim, float* output) {
    const float scale = 1 / total[padded(head_dim) + 1];
    for_each_vector(head_dim, [&](int at, int lanes) {
        store_first(output + at, lanes, load(total + at) * scale);
    });
}

}  // namespace
