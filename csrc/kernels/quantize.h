// Turning a span of floats into small integers that share a scale.
//
// Weights and activations are both rotated by a Hadamard transform first. That leaves their dot
// product as it was and spreads each outlier over its span, so few bits are wasted on range.
//
// On CPUs without a dot product instruction, scales also bound the Euclidean length of each run of
// 16 values by 181. By Cauchy-Schwarz the dot product of two runs then fits 16 bits
// (181 * 181 < 32768), so a whole run is summed in 16-bit lanes, exactly and faster.
#pragma once

#include "kernels/tile.h"

namespace {

// The bound on runs costs precision, which a shorter span wins back.
constexpr int kSpanColumns = kNarrowSums ? 64 : kBlockColumns;
constexpr int kGroupColumns = 64;     // a row's last span is padded to a multiple of this
constexpr int kRunLanes = kLanes < 8 ? kLanes : 8;  // a run is these lanes of two vectors
constexpr float kRunLength = 178.9f;  // rounding 16 values can add 2

// The magnitudes of 4-bit weights, spaced for a bell curve. 16 of the largest keep the bound.
constexpr int kLevels[8] = {2, 7, 11, 16, 22, 28, 35, 45};
constexpr float kLevelsPerDeviation = 16.8f;

INLINE int padded_span(int columns) { return ceil_div(columns, kGroupColumns) * kGroupColumns; }

template <int Distance = 1>
INLINE Floats rotate_lanes(Floats x) {
    if constexpr (Distance == kLanes) return x;
    else {
        Floats signs;
        UNROLL for (int i = 0; i < kLanes; i++) signs[i] = i & Distance ? -1 : 1;
        return rotate_lanes<2 * Distance>(multiply_add(x, signs, swap_lanes<Distance>(x)));
    }
}

// Each lane gets the sum of its run's.
template <class Vector>
INLINE Vector sum_runs(Vector x) {
    if constexpr (kRunLanes == 8) x += swap_lanes<4>(x);
    x += swap_lanes<2>(x);
    return x + swap_lanes<1>(x);
}

struct Span {
    Floats values[kSpanColumns / kLanes];
    int vectors;

    // Missing values are zeros.
    INLINE Span(const float* source, int columns) : vectors(padded_span(columns) / kLanes) {
        const int whole = columns / kLanes;
        for (int i = 0; i < whole; i++) values[i] = load(source + i * kLanes);
        for (int i = whole; i < vectors; i++) values[i] = Floats{};
        if (columns % kLanes) values[whole] = load_first(source + whole * kLanes, columns % kLanes);
    }

    // How many values are rotated together. Rotating twice multiplies by it.
    INLINE int rotated_size() const { return (vectors & -vectors) * kLanes; }

    INLINE void rotate() {
        UNROLL for (int i = 0; i < vectors; i++) values[i] = rotate_lanes(values[i]);
        UNROLL for (int step = 1; step < kSpanColumns / kLanes; step *= 2) {
            if (step >= (vectors & -vectors)) break;
            UNROLL for (int pair = 0; pair < vectors / 2; pair++) {
                const int i = pair + (pair & -step);
                const Floats low = values[i], high = values[i + step];
                values[i] = low + high, values[i + step] = low - high;
            }
        }
    }

    INLINE float scale(bool of_activations) const {
        const float scale = largest_magnitude(values, vectors) / 126.9f;
        if (!kNarrowSums) return scale;
        Floats squares = {}, pairs = {};
        for (int i = 0; i < vectors; i += 2) {
            const Floats a = values[i], b = values[i + 1];
            squares = larger(squares, sum_runs(a * a + b * b));
            // With neighbours' sums bounded, two products with unsigned weights never saturate.
            if (of_activations) pairs = larger(pairs, magnitude(a + b));
        }
        const float length = __builtin_sqrtf(largest_lane(squares));
        return larger(larger(length / kRunLength, largest_lane(pairs) / 126.9f), scale);
    }
};

// Four vectors make a vector of quads, each a lane of all four. Its two pairs are in two runs.
struct Codes {
    Ints values[kSpanColumns / kLanes];
    int vectors;

    INLINE void round(const Span& span, float scale) {
        const float inverse = inverse_of(scale);
        vectors = span.vectors;
        for (int i = 0; i < vectors; i++) values[i] = round_to_codes(span.values[i], inverse);
    }

    INLINE void write_quads(void* quads, int offset = 0) const {
        for (int i = 0; i < vectors; i += 4) {
            Words packed = {};
            UNROLL for (int byte = 0; byte < 4; byte++)
                packed |= (Words(values[i + byte] + offset) & 0xff) << (8 * byte);
            store(static_cast<uint8_t*>(quads) + i * kLanes, packed);
        }
    }

    // What each sum starts from, to cancel the weights' offset. Narrow ones start at every run.
    INLINE void write_starts(int32_t* starts) const {
        if constexpr (kNarrowSums) {
            for (int i = 0; i < vectors; i += 4) {
                const Ints low = -kWeightOffset * sum_runs(values[i] + values[i + 1]),
                           high = -kWeightOffset * sum_runs(values[i + 2] + values[i + 3]);
                const Words both = (Words(low) & 0xffff) | Words(high) << 16;
                UNROLL for (int lane = 0; lane < kLanes; lane += kRunLanes) *starts++ = both[lane];
            }
        } else {
            Ints sums = {};
            for (int i = 0; i < vectors; i++) sums += values[i];
            *starts = -kWeightOffset * sum_lanes(sums);
        }
    }
};

// Weight scales are stored as bf16. Rounding up keeps the bounds.
INLINE float round_up_to_bf16(float x) {
    const uint32_t bits = (load<uint32_t>(&x) + 0xffff) & 0xffff0000;
    return x == x ? load<float>(&bits) : x;
}

INLINE float quantize_int8(const Span& span, Codes& codes) {
    const float scale = round_up_to_bf16(span.scale(false));
    codes.round(span, scale);
    return scale;
}

// For each magnitude, `entries` at the index of the nearest level.
INLINE Floats at_nearest_level(Floats magnitudes, const int (&entries)[8]) {
    Floats entry = splat(float(entries[0]));
    UNROLL for (int i = 1; i < 8; i++) {
        entry = magnitudes > 0.5f * (kLevels[i - 1] + kLevels[i]) ? splat(float(entries[i])) : entry;
    }
    return entry;
}

// A code is the index of a level, plus 8 if it is negative.
INLINE float quantize_int4(const Span& span, Codes& codes) {
    const float largest = largest_magnitude(span.values, span.vectors);
    Floats energy = {};
    for (int i = 0; i < span.vectors; i++) energy += span.values[i] * span.values[i];
    const float deviation = __builtin_sqrtf(sum_lanes(energy) / (span.vectors * kLanes));
    const float guess = smaller(kLevelsPerDeviation / deviation, 60 / largest);
    float best_fit = -1, best_inverse = 0, best_scale = largest;
    for (int trial = -3; trial <= 3 && largest > 1e-18f; trial++) {
        const float inverse = guess * (1 + 0.05f * trial);
        Floats products = {}, squares = {};
        for (int i = 0; i < span.vectors; i++) {
            const Floats x = magnitude(span.values[i]);
            const Floats level = at_nearest_level(x * inverse, kLevels);
            products += level * x, squares += level * level;
        }
        // The least-squares scale for these levels, and the energy that it accounts for.
        const float product = sum_lanes(products), scale = product / sum_lanes(squares);
        if (product * scale > best_fit)
            best_fit = product * scale, best_inverse = inverse, best_scale = scale;
    }
    codes.vectors = span.vectors;
    for (int i = 0; i < span.vectors; i++) {
        const Floats x = span.values[i];
        const Floats index = at_nearest_level(magnitude(x) * best_inverse, {0, 1, 2, 3, 4, 5, 6, 7});
        codes.values[i] = __builtin_convertvector(index, Ints) | ((x < 0) & 8);
    }
    return round_up_to_bf16(best_scale * (1 - 0x1p-9f));
}

}  // namespace
