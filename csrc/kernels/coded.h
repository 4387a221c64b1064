// Weights that came already quantized, as in a GGUF file, times 8-bit activations.
//
// They cannot be rotated without rounding them again, so they keep their codes and scales, and the
// activations get a scale for each group of 32. For each group a record has a step of two vectors
// per bit of the codes, and then the group's factors: a scale, perhaps an offset, perhaps both
// again for the second half. Factors are f16, or with two levels bytes, and the record then starts
// with the f16 numbers that multiply them.
#pragma once

#include "kernels/tile.h"

namespace {

constexpr int kCodedGroups = kBlockColumns / kCodedSize, kCodedQuads = kCodedSize / 4;
// What 8-bit codes are stored with in place of their 128. Narrow sums need them signed.
constexpr int kByteMiddle = kNarrowSums ? 0 : kWeightOffset;

// Codes of 3, 5 or 6 bits lie in two planes: their low bits, and the rest.
struct Plane {
    int first_step, bits;

    constexpr int step(int quad) const { return first_step + quad * bits / 8; }
    constexpr int shift(int quad) const { return quad * bits % 8; }
    constexpr uint32_t mask() const { return ((1u << bits) - 1) * 0x01010101; }
};

constexpr Plane low_plane(int bits) { return {0, bits == 8 ? 8 : bits >= 4 ? 4 : 2}; }
constexpr Plane high_plane(int bits) { return {low_plane(bits).bits, bits - low_plane(bits).bits}; }

struct alignas(kLineBytes) CodedInput {
    int8_t codes[kBlockColumns];
    float scales[kCodedGroups];
    // For each part, which is a group or half of one:
    int32_t starts[2 * kCodedGroups];  // of sums: they take the middle code away
    float totals[2 * kCodedGroups];    // of the activations, for the offsets
};

// Reads a record. In an expanded one, codes are bytes and factors are floats.
template <int Bits, bool Halves, bool IsExpanded = false>
struct CodedLayout {
    using Input = CodedInput;
    // Only narrow sums make the arithmetic depend on how large the codes are.
    using Expanded = CodedLayout<!kNarrowSums || Bits == 8 ? 8 : Bits <= 4 ? 4 : 6, Halves, true>;
    static constexpr int kTileRows = kCodedTileRows;
    static constexpr int kCodeBytes = (IsExpanded ? 8 : Bits) * 2 * kVectorBytes;

    static constexpr int factors(Coding coding) {
        return (1 + Halves) * (1 + coding.has_offsets);
    }

    static constexpr size_t head_bytes(Coding coding) {
        return !IsExpanded && coding.two_levels ? (1 + coding.has_offsets) * kVectorBytes : 0;
    }

    static constexpr size_t group_bytes(Coding coding) {
        const int count = factors(coding);
        const int vectors = IsExpanded ? 2 * count : coding.two_levels ? (count + 1) / 2 : count;
        return kCodeBytes + vectors * kVectorBytes;
    }

    static constexpr size_t bytes(Coding coding, int columns) {
        return head_bytes(coding) + columns / kCodedSize * group_bytes(coding);
    }

    static INLINE Ints read_codes(const uint8_t* group, int quad, int side) {
        constexpr Plane low = low_plane(IsExpanded ? 8 : Bits), high = high_plane(Bits);
        const auto words = [&](Plane plane) INLINED {
            return load<Words>(group + (2 * plane.step(quad) + side) * kVectorBytes);
        };
        Words codes = words(low) >> low.shift(quad) & low.mask();
        if constexpr (!IsExpanded && high.bits > 0) {
            const int up = low.bits - high.shift(quad);
            codes |= (up >= 0 ? words(high) << up : words(high) >> -up) & high.mask() << low.bits;
        }
        return Ints(codes);
    }

    static INLINE Floats read_factor(const uint8_t* record, const uint8_t* group, Coding coding,
                                     int half, bool is_offset, int side) {
        const int index = half * (1 + coding.has_offsets) + is_offset, entry = 2 * index + side;
        group += kCodeBytes;
        if (IsExpanded) return load(group + entry * kVectorBytes);
        if (!coding.two_levels) return load_f16(group + entry * kVectorBytes / 2);
        const Words four = load<Words>(group + entry / 4 * kVectorBytes);
        return to_floats(Ints(four << (24 - entry % 4 * 8)) >> 24) *
               load_f16(record + (2 * is_offset + side) * kVectorBytes / 2);
    }

    static void prepare(const Panels& panels, const float* values, int columns, Input* input) {
        typedef int16_t Shorts __attribute__((vector_size(kLanes * 2)));
        typedef int8_t Bytes __attribute__((vector_size(kLanes)));
        constexpr int kVectors = kCodedSize / kLanes;
        const Coding coding = panels.coding;
        const int middle = (coding.has_offsets ? 0 : 1 << (Bits - 1)) -
                           (Bits == 8 ? 128 - kByteMiddle : 0);
        for (int group = 0; group < columns / kCodedSize; group++) {
            Floats rest[kVectors];
            std::memcpy(rest, values + group * kCodedSize, sizeof rest);
            for (Input* pass = input; pass < input + panels.passes; pass++) {
                const float scale = largest_magnitude(rest, kVectors) / 127;
                const float inverse = inverse_of(scale);
                Ints sums[2] = {};
                UNROLL for (int i = 0; i < kVectors; i++) {
                    const Ints codes = round_to_codes(rest[i], inverse);
                    store(pass->codes + group * kCodedSize + i * kLanes,
                          __builtin_convertvector(__builtin_convertvector(codes, Shorts), Bytes));
                    sums[2 * i / kVectors] += codes;
                    rest[i] -= to_floats(codes) * scale;
                }
                pass->scales[group] = scale;
                for (int half = 0; half <= Halves; half++) {
                    const int sum = sum_lanes(Halves ? sums[half] : sums[0] + sums[1]);
                    pass->starts[half * kCodedGroups + group] = -middle * sum;
                    pass->totals[half * kCodedGroups + group] = scale * sum;
                }
            }
        }
    }

    // Adds the products of half a group to `dots`.
    template <int Rows, int Vectors, class Weights, class Inputs>
    static INLINE void add_half(Ints (&dots)[Rows][Vectors], Weights weights, Inputs inputs) {
        if constexpr (!kNarrowSums) return add_quads<kCodedQuads / 2>(dots, weights, inputs);
        else {
            constexpr int kRunQuads = Bits == 8 ? 1 : Bits == 6 ? 2 : 4;  // that fit 16 bits
            UNROLL for (int first = 0; first < kCodedQuads / 2; first += kRunQuads) {
                Ints runs[Rows][Vectors] = {};
                const auto run_weights = [&](int quad, int v) INLINED { return weights(first + quad, v); };
                const auto run_inputs = [&](int row) INLINED { return inputs(row) + 4 * first; };
                if constexpr (Bits == 8) {
                    add_words(
                        dots, [&](int v) INLINED { return run_weights(0, v); }, run_inputs,
                        [](auto sums, Ints w, Ints x) INLINED { return dot_signed_quads(sums, w, x); });
                } else {
                    add_quads<kRunQuads>(runs, run_weights, run_inputs);
                    for_each_sum<Rows, Vectors>(
                        [&](int row, int v) INLINED { dots[row][v] += widen_sums(runs[row][v]); });
                }
            }
        }
    }

    template <int Rows, int Panels>
    static __attribute__((noinline)) void add(Tile& tile) {
        constexpr int kVectors = 2 * Panels;
        const Input* inputs = reinterpret_cast<const Input*>(tile.inputs);
        const Coding coding = tile.coding;
        Floats sums[Rows][kVectors];
        for_each_sum<Rows, kVectors>(
            [&](int row, int v) INLINED { sums[row][v] = tile.sums[row * kVectors + v]; });
        const size_t groups = tile.columns / kCodedSize, stride = group_bytes(coding);
        for (size_t group = 0, at = head_bytes(coding); group < groups; group++, at += stride) {
            tile.prefetch<Panels>();
            Ints dots[Rows][kVectors];
            const auto start = [&](int half) INLINED {
                for_each_sum<Rows, kVectors>([&](int row, int v) INLINED {
                    dots[row][v] = splat(inputs[row].starts[half * kCodedGroups + group]);
                });
            };
            const auto multiply = [&](int half) INLINED {
                add_half(
                    dots,
                    [&](int quad, int v) INLINED {
                        return read_codes(tile.records[v / 2] + at, half * 4 + quad, v % 2);
                    },
                    [&](int row) INLINED { return inputs[row].codes + group * kCodedSize + half * 16; });
            };
            const auto finish = [&](int half) INLINED {
                const auto factor = [&](bool is_offset, int v) INLINED {
                    const uint8_t* record = tile.records[v / 2];
                    return read_factor(record, record + at, coding, half, is_offset, v % 2);
                };
                UNROLL for (int v = 0; v < kVectors; v++) {
                    const Floats scale = factor(false, v);
                    UNROLL for (int row = 0; row < Rows; row++) {
                        sums[row][v] = multiply_add(to_floats(dots[row][v]),
                                                    scale * inputs[row].scales[group], sums[row][v]);
                    }
                }
                if (!coding.has_offsets) return;
                add_outer_product(
                    sums, [&](int row) INLINED { return inputs[row].totals[half * kCodedGroups + group]; },
                    [&](int v) INLINED { return factor(true, v); });
            };
            start(0), multiply(0);
            if (Halves) finish(0), start(1);
            multiply(1), finish(Halves);
        }
        for_each_sum<Rows, kVectors>(
            [&](int row, int v) INLINED { tile.sums[row * kVectors + v] = sums[row][v]; });
    }

    static void expand(const uint8_t* record, Coding coding, int columns, uint8_t* target) {
        const uint8_t* group = record + head_bytes(coding);
        for (int at = 0; at < columns; at += kCodedSize, group += group_bytes(coding)) {
            const auto append = [&](auto vector) INLINED { store(target, vector), target += kVectorBytes; };
            UNROLL for (int i = 0; i < 2 * kCodedQuads; i++) append(read_codes(group, i / 2, i % 2));
            for (int half = 0; half <= Halves; half++) {
                for (int is_offset = 0; is_offset <= coding.has_offsets; is_offset++) {
                    UNROLL for (int side = 0; side < 2; side++)
                        append(read_factor(record, group, coding, half, is_offset, side));
                }
            }
        }
    }

    static void pack_group(uint8_t* record, Coding coding, int channel, int index,
                           const CodedGroup& source) {
        constexpr Plane low = low_plane(Bits), high = high_plane(Bits);
        uint8_t* group = record + head_bytes(coding) + index * group_bytes(coding);
        uint32_t steps[Bits] = {};
        UNROLL for (int quad = 0; quad < kCodedQuads; quad++) {
            uint32_t codes = load<uint32_t>(source.codes + 4 * quad);
            if (Bits == 8 && kByteMiddle == 0) codes ^= 0x80808080;
            steps[low.step(quad)] |= (codes & low.mask()) << low.shift(quad);
            if constexpr (high.bits > 0)
                steps[high.step(quad)] |= (codes >> low.bits & high.mask()) << high.shift(quad);
        }
        UNROLL for (int step = 0; step < Bits; step++)
            store(group + step * 2 * kVectorBytes + 4 * channel, steps[step]);

        const auto store_half = [&](uint8_t* vector, float value) {
            uint16_t narrow[kLanes];
            store_f16(narrow, splat(value));
            store(vector + 2 * channel, narrow[0]);
        };
        for (int i = 0; i < factors(coding); i++) {
            const int half = i / (1 + coding.has_offsets), is_offset = i % (1 + coding.has_offsets);
            const int entry = 2 * i + channel / kLanes;
            if (!coding.two_levels) {
                store_half(group + kCodeBytes + i * kVectorBytes,
                           source.units[is_offset] * source.multiples[half][is_offset]);
                continue;
            }
            store_half(record + is_offset * kVectorBytes, source.units[is_offset]);
            group[kCodeBytes + entry / 4 * kVectorBytes + channel % kLanes * 4 + entry % 4] =
                source.multiples[half][is_offset];
        }
    }

    static void unpack(const uint8_t* record, Coding coding, int channel, int columns, float* output) {
        const int side = channel / kLanes, lane = channel % kLanes;
        const uint8_t* group = record + head_bytes(coding);
        for (int at = 0; at < columns; at += kCodedSize, group += group_bytes(coding)) {
            for (int quad = 0; quad < kCodedQuads; quad++) {
                const int half = Halves && quad >= kCodedQuads / 2;
                const float scale = read_factor(record, group, coding, half, false, side)[lane];
                const float offset = coding.has_offsets
                                         ? read_factor(record, group, coding, half, true, side)[lane]
                                         : scale * -(1 << (Bits - 1));
                uint32_t codes = read_codes(group, quad, side)[lane];
                if (Bits == 8 && kByteMiddle == 0) codes ^= 0x80808080;
                for (int byte = 0; byte < 4; byte++)
                    *output++ = (codes >> 8 * byte & 0xff) * scale + offset;
            }
        }
    }
};

}  // namespace
