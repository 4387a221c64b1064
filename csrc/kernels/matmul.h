// One panel of weights times every row of activations, a tile of rows at a time.
#pragma once

#include "kernels/formats.h"

namespace {

constexpr int kLineBytes = 64;
constexpr int kPrefetchDistance = 2048;

// Fetches weights ahead of their use, a few lines at each turn of a tile's loop.
struct Prefetcher {
    uintptr_t next;
    int lines;

    // A lone tile reads just behind its prefetches. Several tiles share out the next panel.
    Prefetcher(const uint8_t* panel, size_t panel_bytes, int turn_bytes, int tiles)
        : next(uintptr_t(panel) + (tiles == 1 ? kPrefetchDistance : panel_bytes)),
          lines(ceil_div(turn_bytes, kLineBytes * tiles)),
          advance(ceil_div(turn_bytes, tiles)) {}

    INLINE void turn() {
        for (int i = 0; i < lines; i++) {
            __builtin_prefetch(reinterpret_cast<const void*>(next + i * kLineBytes), 0, 3);
        }
        next += advance;
    }

    int advance;
};

__attribute__((noinline)) void activate_tile(const Product& product, int panel, int first_row,
                                             int rows, const Floats (*sums)[2]) {
    for (int row = 0; row < rows; row++) {
        Floats left = sums[row][0], right = sums[row][1];
        if (product.bias) {
            left += load(product.bias + panel * kPanelWidth);
            right += load(product.bias + panel * kPanelWidth + kLanes);
        }
        left = activate(left, product.activation);
        float* output = product.output + (first_row + row) * product.output_stride;
        if (product.gated) {
            store(output + panel * kLanes, left * right);
        } else {
            store(output + panel * kPanelWidth, left);
            store(output + panel * kPanelWidth + kLanes, activate(right, product.activation));
        }
    }
}

template <int Rows>
INLINE void write_tile(const Product& product, int panel, int first_row, Floats (&sums)[Rows][2]) {
    if (product.bias || product.activation != Activation::none) {
        Floats copy[Rows][2];  // so that the sums themselves can stay in registers
        UNROLL for (int row = 0; row < Rows; row++) copy[row][0] = sums[row][0], copy[row][1] = sums[row][1];
        return activate_tile(product, panel, first_row, Rows, copy);
    }
    UNROLL for (int row = 0; row < Rows; row++) {
        float* output = product.output + (first_row + row) * product.output_stride;
        store(output + panel * kPanelWidth, sums[row][0]);
        store(output + panel * kPanelWidth + kLanes, sums[row][1]);
    }
}

constexpr int kStepsPerTurn = 16;

template <class Layout, int Rows>
__attribute__((noinline)) void float_tile(const Product& product, int panel, int first_row,
                                          const uint8_t* step, Prefetcher& shared) {
    Prefetcher prefetcher = shared;
    const size_t stride = product.input_stride;
    const float* input = product.input + first_row * stride;
    Floats sums[Rows][2] = {};
    const auto take_step = [&]() __attribute__((always_inline)) {
        add_outer_product(sums, [&](int row) { return input[row * stride]; },
                          [&](int side) { return Layout::read(step, side); });
        input++, step += Layout::kStepBytes;
    };
    int remaining = product.weights.columns;
    for (; remaining >= kStepsPerTurn; remaining -= kStepsPerTurn) {
        prefetcher.turn();
        UNROLL for (int i = 0; i < kStepsPerTurn; i++) take_step();
    }
    for (; remaining > 0; remaining--) take_step();
    write_tile(product, panel, first_row, sums);
    shared = prefetcher;
}

template <class Layout, int Rows>
__attribute__((noinline)) void integer_tile(const Product& product, int panel, int first_row,
                                            const uint8_t* record, Prefetcher& shared) {
    constexpr int kRuns = kNarrowSums ? 2 : 1, kRunQuads = kQuads / kRuns;
    Prefetcher prefetcher = shared;
    const int groups = ceil_div(product.weights.columns, kGroupSize);
    const QuantizedGroup* input = product.quantized + size_t(first_row) * groups;
    Floats sums[Rows][2] = {};
    for (int group = 0; group < groups; group++) {
        prefetcher.turn();
        Ints dots[Rows][2] = {};
        UNROLL for (int run = 0; run < kRuns; run++) {
            Ints partial[Rows][2];
            UNROLL for (int row = 0; row < Rows; row++) {
                partial[row][0] = partial[row][1] = splat(input[row].sums[run]);
            }
            UNROLL for (int quad = run * kRunQuads; quad < (run + 1) * kRunQuads; quad++) {
                const Ints left = Layout::read(record, quad, 0);
                const Ints right = Layout::read(record, quad, 1);
                UNROLL for (int row = 0; row < Rows; row++) {
                    const Ints activations = splat(input[row].words[quad]);
                    partial[row][0] = dot_quads(partial[row][0], left, activations);
                    partial[row][1] = dot_quads(partial[row][1], right, activations);
                }
            }
            UNROLL for (int row = 0; row < Rows; row++) {
                dots[row][0] += widen_sums(partial[row][0]);
                dots[row][1] += widen_sums(partial[row][1]);
            }
        }
        UNROLL for (int side = 0; side < 2; side++) {
            const Floats scales = BF16::read(record + Layout::kScalesAt, side);
            UNROLL for (int row = 0; row < Rows; row++) {
                const Floats dot = __builtin_convertvector(dots[row][side], Floats);
                sums[row][side] = multiply_add(dot, scales * input[row].scale, sums[row][side]);
            }
        }
        input += kQuantizedTileRows, record += Layout::kRecordBytes;
    }
    write_tile(product, panel, first_row, sums);
    shared = prefetcher;
}

template <int Bits, int Rows>
__attribute__((noinline)) void coded_tile(const Product& product, int panel, int first_row,
                                          const uint8_t* record, Prefetcher& shared) {
    constexpr int kHalfPairs = kCodedSize / 4;
    Prefetcher prefetcher = shared;
    const Coding coding = product.weights.coding;
    const int groups = product.weights.columns / kCodedSize, record_bytes = coded_record_bytes(coding);
    const QuantizedGroup* input = product.quantized + size_t(first_row) * groups;
    Floats sums[Rows][2] = {};
    for (int group = 0; group < groups; group++) {
        prefetcher.turn();
        Ints dots[Rows][2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int pair = half * kHalfPairs; pair < (half + 1) * kHalfPairs; pair++) {
                const Ints left = read_codes<Bits>(record, pair, 0);
                const Ints right = read_codes<Bits>(record, pair, 1);
                UNROLL for (int row = 0; row < Rows; row++) {
                    dots[row][0] = dot_pairs(dots[row][0], left, splat(input[row].words[pair]));
                    dots[row][1] = dot_pairs(dots[row][1], right, splat(input[row].words[pair]));
                }
            }
            if (half == 0 && !coding.halves) continue;
            UNROLL for (int side = 0; side < 2; side++) {
                const Affine weights = read_affine(record, coding, half, side);
                UNROLL for (int row = 0; row < Rows; row++) {
                    const int32_t* totals = input[row].sums;
                    const float total = coding.halves ? totals[half] : totals[0] + totals[1];
                    const Floats dot = __builtin_convertvector(dots[row][side], Floats);
                    const Floats scaled = multiply_add(dot, weights.scale, weights.offset * total);
                    sums[row][side] = multiply_add(scaled, splat(input[row].scale), sums[row][side]);
                    dots[row][side] = Ints{};
                }
            }
        }
        input += kQuantizedTileRows, record += record_bytes;
    }
    write_tile(product, panel, first_row, sums);
    shared = prefetcher;
}

template <class Layout>
void multiply_floats(const Product& product, int panel, const uint8_t* weights) {
    const int tiles = ceil_div(product.rows, kFloatTileRows);
    Prefetcher prefetcher(weights, product.weights.panel_bytes, kStepsPerTurn * Layout::kStepBytes,
                          tiles);
    // Tiles of even height, since one of a row or two would wait on its own sums.
    for (int tile = 0, row = 0; tile < tiles; tile++) {
        const int height = ceil_div(product.rows - row, tiles - tile);
        with_constant<kFloatTileRows>(height, [&](auto rows) {
            float_tile<Layout, rows.value>(product, panel, row, weights, prefetcher);
        });
        row += height;
    }
}

// Calls `tile(rows, first_row, prefetcher)` for each tile of quantized activations.
template <class Tile>
INLINE void for_each_tile(const Product& product, const uint8_t* weights, int record_bytes, Tile tile) {
    Prefetcher prefetcher(weights, product.weights.panel_bytes, record_bytes,
                          ceil_div(product.rows, kQuantizedTileRows));
    for (int row = 0; row < product.rows; row += kQuantizedTileRows) {
        const int height = smaller(kQuantizedTileRows, product.rows - row);
        with_constant<kQuantizedTileRows>(height, [&](auto rows) { tile(rows, row, prefetcher); });
    }
}

template <class Layout, class Stored = Layout>
void multiply_integers(const Product& product, int panel, const uint8_t* weights,
                       const uint8_t* stored) {
    for_each_tile(product, stored, Stored::kRecordBytes, [&](auto rows, int row, Prefetcher& ahead) {
        integer_tile<Layout, rows.value>(product, panel, row, weights, ahead);
    });
}

void multiply_coded(const Product& product, int panel, const uint8_t* weights) {
    const Coding coding = product.weights.coding;
    for_each_tile(product, weights, coded_record_bytes(coding), [&](auto rows, int row, Prefetcher& ahead) {
        with_bits(coding.bits, [&](auto bits) {
            coded_tile<bits.value, decltype(rows)::value>(product, panel, row, weights, ahead);
        });
    });
}

void expand_int4(const uint8_t* record, int groups, uint8_t* target) {
    for (int group = 0; group < groups; group++) {
        UNROLL for (int quad = 0; quad < kQuads; quad++) {
            store(target + 2 * quad * kVectorBytes, Int4::read(record, quad, 0));
            store(target + (2 * quad + 1) * kVectorBytes, Int4::read(record, quad, 1));
        }
        store(target + Int8::kScalesAt, load<Words>(record + Int4::kScalesAt));
        record += Int4::kRecordBytes, target += Int8::kRecordBytes;
    }
}

void multiply_panel(const Product& product, int panel, uint8_t* scratch) {
    const uint8_t* weights = product.weights.data + panel * product.weights.panel_bytes;
    switch (product.weights.format) {
        case Format::f32: return multiply_floats<F32>(product, panel, weights);
        case Format::f16: return multiply_floats<F16>(product, panel, weights);
        case Format::bf16: return multiply_floats<BF16>(product, panel, weights);
        case Format::int8: return multiply_integers<Int8>(product, panel, weights, weights);
        case Format::coded: return multiply_coded(product, panel, weights);
        case Format::int4:
            if (product.rows <= 2 * kQuantizedTileRows) {
                return multiply_integers<Int4>(product, panel, weights, weights);
            }
            expand_int4(weights, ceil_div(product.weights.columns, kGroupSize), scratch);
            return multiply_integers<Int8, Int4>(product, panel, scratch, weights);
    }
}

}  // namespace
