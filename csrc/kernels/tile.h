// What a layout's arithmetic is given: one block of columns, of a few panels and a few rows.
//
// A layout says how its format lies in a panel, which is one record for each block. It has:
//   Input                     a block of one row of activations, which `prepare` makes
//   bytes(coding, columns)    the size of a record
//   add<Rows, Panels>(tile)   adds the block's products to the tile's sums
//   Expanded, expand          the form that many rows read, and how to make it, if it is another
#pragma once

#include "kernels/math.h"

namespace {

constexpr int kLineBytes = 64;
constexpr int kTurnColumns = 32;  // a tile prefetches once in so many columns

struct Tile {
    const uint8_t* records[kMaxStreams];
    Coding coding;
    int columns;
    const uint8_t* inputs;  // an Input for each row
    Floats* sums;           // [row][panel][side]
    uintptr_t prefetch_at;
    size_t prefetch_bytes;  // at each turn

    // `prefetch_at` is ahead of the first panel's record, and the others get as far.
    template <int Panels, int CacheLevel = 1>
    INLINE void prefetch() {
        const uintptr_t first = prefetch_at, end = prefetch_at += prefetch_bytes;
        for (uintptr_t at = first; at < end; at += kLineBytes) {
            UNROLL for (int i = 0; i < Panels; i++) {
                const uintptr_t own = at + (records[i] - records[0]);
                __builtin_prefetch(reinterpret_cast<const void*>(own), 0, 4 - CacheLevel);
            }
        }
    }
};

// Calls `body(row, v)` for each of a tile's vectors.
template <int Rows, int Vectors, class Body>
INLINE void for_each_sum(Body body) {
    UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < Vectors; v++) body(row, v);
    }
}

// sums[row][v] = step(sums[row][v], weights(v), the word at input(row) in every lane)
template <int Rows, int Vectors, class Sum, class Weights, class Input, class Step>
INLINE void add_words(Sum (&sums)[Rows][Vectors], Weights weights, Input input, Step step) {
    if constexpr (Vectors <= Rows) {
        Ints held[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) held[v] = weights(v);
        UNROLL for (int row = 0; row < Rows; row++) {
            const Ints word = splat(load<int32_t>(input(row)));
            UNROLL for (int v = 0; v < Vectors; v++)
                sums[row][v] = step(sums[row][v], held[v], word);
        }
    } else {
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Ints held = weights(v);
            UNROLL for (int row = 0; row < Rows; row++)
                sums[row][v] = step(sums[row][v], held, splat(load<int32_t>(input(row))));
        }
    }
}

// Adds the products of `Quads` times four bytes: `weights(quad, v)` by those from `input(row)` on.
template <int Quads, int Rows, int Vectors, class Weights, class Input>
INLINE void add_quads(Ints (&dots)[Rows][Vectors], Weights weights, Input input) {
    UNROLL for (int quad = 0; quad < Quads; quad++) {
        add_words(
            dots, [&](int v) INLINED { return weights(quad, v); },
            [&](int row) INLINED { return input(row) + 4 * quad; },
            [](Ints sums, Ints w, Ints x) INLINED { return dot_quads(sums, w, x); });
    }
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// The largest magnitude, or NaN if there is one.
INLINE float largest_magnitude(const Floats* vectors, int count) {
    Ints top = {};
    for (int i = 0; i < count; i++) top = larger(top, Ints(magnitude(vectors[i])));
    const int32_t bits = largest_lane(top);
    return load<float>(&bits);
}

INLINE float inverse_of(float scale) { return scale > 1e-35f ? 1 / scale : 0; }

// Rounds to 8 bits.
INLINE Ints round_to_codes(Floats x, float inverse_scale) {
    return Ints(Words(x * inverse_scale + kRounder) << 24) >> 24;
}

// Two bf16 numbers share each lane, so that a shift or a mask widens them.
INLINE Floats widen_bf16(Words both, int which) {
    return Floats(which ? both & 0xffff0000 : both << 16);
}

// Where a channel's number lies in a vector that holds both sides so.
INLINE int bf16_place(int channel) { return channel % kLanes * 4 + channel / kLanes * 2; }

}  // namespace
