// Products on AVX512-BF16 and on AMX. They read the panels of the other AVX-512 kernels.
//
// Tiles 0 to 3 hold the sums of two lots of 16 rows by a panel's two sides, tiles 4 and 5 those
// rows' inputs, and tiles 6 and 7 the sides' weights. One shape serves all, so rows past the last
// are computed too, and ignored.
#pragma once

#include "kernels/formats.h"
#include "simd/amx.h"

namespace {

struct NativeBF16Dot : BF16Layout<NativeBF16Dot> {
    static INLINE Floats step(Floats sums, Ints weights, Ints inputs) {
        return dot_bf16(sums, weights, inputs);
    }
};

// One stream suits the memory prefetcher of AMD's CPUs, which are most of those without AMX.
void multiply_with_bf16(const Product& product, Range panels) {
    if (product.weights.format != Format::bf16_dot) return multiply<1>(product, panels);
    multiply_as<NativeBF16Dot, 1>(product, panels);
}

constexpr int kLeastAmxRows = 5;  // integer products of fewer rows take fewer cycles in vectors
constexpr size_t kPairBytes = 2 * kVectorBytes;  // between the rows of weights, and of sums
static_assert(kSlabRows % (2 * kAmxRows) == 0 && kOverreadRows >= kAmxRows);

// Adds the products of the `step`th 64 bytes of each row.
template <bool IsBF16, class Input>
INLINE void add_amx_step(const Input* inputs, const uint8_t* weights, int step, bool has_two_lots) {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(inputs) + step * kVectorBytes;
    weights += step * kAmxRows * kPairBytes;
    load_tile<4>(bytes, sizeof(Input));
    load_tile<6>(weights, kPairBytes);
    multiply_tiles<IsBF16, 0, 4, 6>();
    load_tile<7>(weights + kVectorBytes, kPairBytes);
    multiply_tiles<IsBF16, 1, 4, 7>();
    if (!has_two_lots) return;
    load_tile<5>(bytes + kAmxRows * sizeof(Input), sizeof(Input));
    multiply_tiles<IsBF16, 2, 5, 6>();
    multiply_tiles<IsBF16, 3, 5, 7>();
}

INLINE void store_amx_sums(void* target, bool has_two_lots) {
    Floats* sums = static_cast<Floats*>(target);
    store_tile<0>(sums, kPairBytes), store_tile<1>(sums + 1, kPairBytes);
    if (!has_two_lots) return;
    store_tile<2>(sums + 2 * kAmxRows, kPairBytes), store_tile<3>(sums + 2 * kAmxRows + 1, kPairBytes);
}

struct AmxTiles {
    static INLINE int count(int rows) { return ceil_div(rows, 2 * kAmxRows); }
};

struct AmxBF16Tiles : AmxTiles {
    static void add(Tile& tile, int rows) {
        const auto* inputs = reinterpret_cast<const BF16Input*>(tile.inputs);
        for (int row = 0; row < rows; row += 2 * kAmxRows) {
            const bool has_two_lots = rows - row > kAmxRows;
            Floats* sums = tile.sums + 2 * row;
            load_tile<0>(sums, kPairBytes), load_tile<1>(sums + 1, kPairBytes);
            if (has_two_lots) {
                load_tile<2>(sums + 2 * kAmxRows, kPairBytes);
                load_tile<3>(sums + 2 * kAmxRows + 1, kPairBytes);
            }
            for (int step = 0; step * kBF16TileColumns < tile.columns; step++) {
                tile.prefetch<1, 2>();
                add_amx_step<true>(inputs + row, tile.records[0], step, has_two_lots);
            }
            store_amx_sums(sums, has_two_lots);
        }
    }
};

// Tiles cannot scale, so the vector unit scales one set of rows while they multiply the next.
struct AmxIntegerTiles : AmxTiles {
    static void add(Tile& tile, int rows) {
        const auto* inputs = reinterpret_cast<const Int8::Input*>(tile.inputs);
        const uint8_t* record = tile.records[0];
        const int steps = padded_span(tile.columns) / kGroupColumns;
        Floats* sums = tile.sums;
        Ints dots[2 * kAmxRows][2];
        int scaled = 0;
        const auto scale_until = [&](int end) INLINED {
            for (; scaled < end; scaled++) {
                UNROLL for (int side = 0; side < 2; side++) {
                    const Ints dot = dots[scaled % (2 * kAmxRows)][side] + inputs[scaled].starts[0];
                    Int8::add_scaled(sums[2 * scaled + side], dot, record, side, inputs[scaled].scales[0]);
                }
            }
        };
        for (int row = 0; row < rows; row += 2 * kAmxRows) {
            const bool has_two_lots = rows - row > kAmxRows;
            zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
            for (int step = 0; step < steps; step++) {
                tile.prefetch<1, 2>(), tile.prefetch<1, 2>();
                add_amx_step<false>(inputs + row, record + kVectorBytes, step, has_two_lots);
                scale_until(smaller(row, scaled + kAmxRows / 2));
            }
            scale_until(row);
            store_amx_sums(dots, has_two_lots);
        }
        scale_until(rows);
    }
};

// Integer sums are exact, so few rows may use vectors. A bf16 tile rounds in its own way.
void multiply_with_amx(const Product& product, Range panels) {
    const Format format = product.weights.format;
    const bool is_integer = format == Format::int8 || format == Format::int4;
    if (format != Format::bf16_dot && !(is_integer && product.rows * product.weights.passes >= kLeastAmxRows))
        return multiply<kStreams>(product, panels);
    // Another library may have used this thread's tiles since the last product.
    static constexpr TileConfig kConfig = {
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    configure_tiles(kConfig);
    if (format == Format::int8) multiply_many<Int8, AmxIntegerTiles>(product, panels);
    else if (format == Format::int4) multiply_many<Int4, AmxIntegerTiles>(product, panels);
    else multiply_many<BF16Dot, AmxBF16Tiles>(product, panels);
    release_tiles();
}

}  // namespace
