// Products of int8 and int4 on ARM's i8mm, which multiplies two rows by two channels at once.
// Its sums are exact, so they equal those of the NEON kernels, whose panels it reads.
#pragma once

#include "kernels/formats.h"

namespace {

// Each factor is two vectors of 8 bytes, and the sums are [row][channel].
INLINE Ints multiply_pairs(Ints sums, Ints rows, Ints channels) {
    asm(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(channels));
    return sums;
}

// The first or the second 8 bytes of `a`, and then of `b`.
INLINE Ints join_halves(Ints a, Ints b, int half) {
    const int64x2_t left = int64x2_t(a), right = int64x2_t(b);
    return Ints(half ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
}

struct PairTiles {
    static constexpr int kTilePairs = 4;  // of rows. A panel has as many pairs of channels.

    static INLINE int count(int rows) { return ceil_div(rows, 2 * kTilePairs); }

    static void add(Tile& tile, int rows) {
        Ints weights[kBlockColumns / 8][4];
        for (int step = 0; step < padded_span(tile.columns) / 8; step++) {
            UNROLL for (int side = 0; side < 2; side++) {
                const Ints first = Int8::read(tile.records[0] + kVectorBytes, 2 * step, side),
                           second = Int8::read(tile.records[0] + kVectorBytes, 2 * step + 1, side);
                weights[step][2 * side] = vzip1q_s32(first, second);
                weights[step][2 * side + 1] = vzip2q_s32(first, second);
            }
        }
        for (int row = 0; row < rows; row += 2 * kTilePairs) {
            with_constant<kTilePairs>(smaller(kTilePairs, ceil_div(rows - row, 2)),
                                      [&](auto pairs) { add_pairs<pairs.value>(tile, weights, row); });
        }
    }

    template <int Pairs>
    static void add_pairs(Tile& tile, const Ints (*weights)[4], int first_row) {
        const auto* inputs = reinterpret_cast<const Int8::Input*>(tile.inputs) + first_row;
        Ints dots[Pairs][4] = {};
        for (int at = 0; at < padded_span(tile.columns); at += 16) {
            if (at % kTurnColumns == 0) tile.prefetch<1, 2>();
            for_each_sum<Pairs, 2>([&](int pair, int half) INLINED {
                const Ints rows = join_halves(load<Ints>(inputs[2 * pair].codes + at),
                                              load<Ints>(inputs[2 * pair + 1].codes + at), half);
                UNROLL for (int i = 0; i < 4; i++)
                    dots[pair][i] = multiply_pairs(dots[pair][i], rows, weights[at / 8 + half][i]);
            });
        }
        for_each_sum<2 * Pairs, 2>([&](int row, int side) INLINED {
            const Ints dot = join_halves(dots[row / 2][2 * side], dots[row / 2][2 * side + 1], row % 2);
            Int8::add_scaled(tile.sums[2 * (first_row + row) + side], dot, tile.records[0], side,
                             inputs[row].scales[0]);
        });
    }
};

void multiply_with_i8mm(const Product& product, Range panels) {
    const Format format = product.weights.format;
    const bool has_many = product.rows * product.weights.passes > 3;
    if (has_many && format == Format::int8) multiply_many<Int8, PairTiles>(product, panels);
    else if (has_many && format == Format::int4) multiply_many<Int4, PairTiles>(product, panels);
    else multiply<kStreams>(product, panels);
}

}  // namespace
