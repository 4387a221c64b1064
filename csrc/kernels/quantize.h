// Turning groups of 64 floats into small integers.
//
// Weights and activations are both rotated by a Hadamard transform first. That leaves their dot
// product as it was and spreads each outlier over its group, so few bits are wasted on range.
//
// On CPUs without a dot product instruction, scales also bound the Euclidean length of each run of
// 16 values by 181. By Cauchy-Schwarz the dot product of two runs then fits 16 bits
// (181 * 181 < 32768), so a whole run is summed in 16-bit lanes, exactly and faster.
#pragma once

#include "kernels/math.h"

namespace {

typedef float Octet __attribute__((vector_size(32)));
typedef int32_t IntOctet __attribute__((vector_size(32)));
typedef uint32_t WordOctet __attribute__((vector_size(32)));

constexpr int kOctets = kGroupSize / 8;
constexpr int kQuads = kGroupSize / 4;
constexpr float kRunLength = 178.9f;  // rounding 16 values can add 2

// The magnitudes of 4-bit weights, spaced for a bell curve. 16 of the largest keep the bound.
constexpr int kLevels[8] = {2, 7, 11, 16, 22, 28, 35, 45};

struct Group {
    Octet octets[kOctets];

    // Missing values are zeros.
    static INLINE Group read(const float* source, int count) {
        Group group;
        if (count >= kGroupSize) {
            UNROLL for (int i = 0; i < kOctets; i++) group.octets[i] = load<Octet>(source + 8 * i);
            return group;
        }
        float whole[kGroupSize] = {};
        std::memcpy(whole, source, count * sizeof(float));
        UNROLL for (int i = 0; i < kOctets; i++) group.octets[i] = load<Octet>(whole + 8 * i);
        return group;
    }

    // Doing this twice multiplies by 64.
    INLINE void rotate() {
        UNROLL for (Octet& x : octets) {
            x = swap_lanes<1>(x) + x * Octet{1, -1, 1, -1, 1, -1, 1, -1};
            x = swap_lanes<2>(x) + x * Octet{1, 1, -1, -1, 1, 1, -1, -1};
            x = swap_lanes<4>(x) + x * Octet{1, 1, 1, 1, -1, -1, -1, -1};
        }
        UNROLL for (int step = 0; step < 3; step++) {
            UNROLL for (int i = 0; i < kOctets; i++) {
                if (i >> step & 1) continue;
                const Octet low = octets[i], high = octets[i + (1 << step)];
                octets[i] = low + high;
                octets[i + (1 << step)] = low - high;
            }
        }
    }

    INLINE float longest_run() const {
        float longest = 0;
        UNROLL for (int i = 0; i < kOctets; i += 2) {
            const Octet squares = octets[i] * octets[i] + octets[i + 1] * octets[i + 1];
            longest = larger(longest, sum_lanes(squares));
        }
        return __builtin_sqrtf(longest);
    }

    // With `pairs`, the sum of two values that are neighbours in a quad counts as a value.
    INLINE float largest(bool pairs) const {
        Octet top = {};
        UNROLL for (int i = 0; i < kOctets; i += 2) {
            top = larger(top, larger(magnitude(octets[i]), magnitude(octets[i + 1])));
            if (pairs) top = larger(top, magnitude(octets[i] + octets[i + 1]));
        }
        return largest_lane(top);
    }

    // With the activations' pairs bounded too, two products with unsigned weights never saturate.
    INLINE float scale(bool of_activations) const {
        if (!kNarrowSums) return largest(false) / 126.9f;
        return larger(largest(of_activations) / 126.9f, longest_run() / kRunLength);
    }

    static INLINE Octet magnitude(Octet x) { return Octet(WordOctet(x) & 0x7fffffff); }
};

// Quad 8h + i holds lane i of octets 4h to 4h + 3. Its low and high pairs are in different runs.
struct Codes {
    IntOctet octets[kOctets];

    static INLINE Codes round(const Group& group, float scale) {
        const float inverse = scale > 1e-35f ? 1 / scale : 0;
        Codes codes;
        UNROLL for (int i = 0; i < kOctets; i++) {
            const WordOctet bits = WordOctet(group.octets[i] * inverse + kRounder);
            codes.octets[i] = IntOctet(bits << 24) >> 24;
        }
        return codes;
    }

    INLINE void write_quads(void* quads, int offset = 0) const {
        UNROLL for (int half = 0; half < 2; half++) {
            WordOctet packed = {};
            UNROLL for (int byte = 0; byte < 4; byte++) {
                packed |= (WordOctet(octets[4 * half + byte] + offset) & 0xff) << (8 * byte);
            }
            store(static_cast<uint8_t*>(quads) + half * sizeof packed, packed);
        }
    }

    INLINE int run_sum(int run) const { return sum_lanes(octets[2 * run] + octets[2 * run + 1]); }
};

// Weight scales are stored as bf16. Rounding up keeps the bounds.
INLINE float round_up_to_bf16(float x) {
    const uint32_t bits = (load<uint32_t>(&x) + 0xffff) & 0xffff0000;
    return load<float>(&bits);
}

INLINE float quantize_int8(const Group& group, Codes& codes) {
    const float scale = round_up_to_bf16(group.scale(false));
    codes = Codes::round(group, scale);
    return scale;
}

// For each magnitude, `entries` at the index of the nearest level.
INLINE Octet at_nearest_level(Octet magnitude, const int (&entries)[8]) {
    Octet entry = float(entries[0]) - Octet{};
    UNROLL for (int i = 1; i < 8; i++) {
        const IntOctet is_past = magnitude > 0.5f * (kLevels[i - 1] + kLevels[i]);
        entry += Octet(is_past & IntOctet(float(entries[i] - entries[i - 1]) - Octet{}));
    }
    return entry;
}

// A code is the index of a level, plus 8 if it is negative.
INLINE float quantize_int4(const Group& group, Codes& codes) {
    const float largest = group.largest(false);
    float best_fit = -1, best_inverse = 0, best_scale = largest;
    for (float reach = 37; reach < 56 && largest > 1e-18f; reach += 3) {
        const float inverse = reach / largest;
        Octet products = {}, squares = {};
        UNROLL for (Octet x : group.octets) {
            const Octet level = at_nearest_level(Group::magnitude(x) * inverse, kLevels);
            products += level * Group::magnitude(x);
            squares += level * level;
        }
        // The least-squares scale for these levels, and the energy that it accounts for.
        const float product = sum_lanes(products), scale = product / sum_lanes(squares);
        if (product * scale > best_fit) {
            best_fit = product * scale, best_inverse = inverse, best_scale = scale;
        }
    }
    UNROLL for (int i = 0; i < kOctets; i++) {
        const Octet x = group.octets[i];
        const Octet index =
            at_nearest_level(Group::magnitude(x) * best_inverse, {0, 1, 2, 3, 4, 5, 6, 7});
        codes.octets[i] = __builtin_convertvector(index, IntOctet) | ((x < 0) & 8);
    }
    return round_up_to_bf16(best_scale * (1 - 0x1p-9f));
}

void quantize_activations(const float* input, int width, QuantizedGroup* target) {
    for (int first = 0; first < width; first += kGroupSize, target += kQuantizedTileRows) {
        Group group = Group::read(input + first, width - first);
        group.rotate();
        const float scale = group.scale(true);
        const Codes codes = Codes::round(group, scale);
        codes.write_quads(target->words);
        target->scale = scale / kGroupSize;
        uint32_t starts[4];
        UNROLL for (int run = 0; run < 4; run++) starts[run] = -kWeightOffset * codes.run_sum(run);
        if (kNarrowSums) {
            target->sums[0] = (starts[0] & 0xffff) | starts[1] << 16;
            target->sums[1] = (starts[2] & 0xffff) | starts[3] << 16;
        } else {
            target->sums[0] = starts[0] + starts[1] + starts[2] + starts[3];
        }
    }
}

}  // namespace
