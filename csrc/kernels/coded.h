// Weights that came already quantized, as in a GGUF file, times 8-bit activations.
//
// They cannot be rotated without rounding them again, so they keep their codes and scales, and the
// activations get a scale for each group of 32. For each group a record has a step of two vectors
// per bit of the codes, and then the multiples of the group's factors: a scale, perhaps an offset,
// perhaps both again for the second half. If there are units, they come at the record's start.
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

// What the kernels multiply in place of each code.
struct LevelTable {
    uint8_t entries[16];

    INLINE LevelTable(const Levels* levels, int bits) {
        for (int i = 0; bits && i < 16; i++)
            entries[i] = levels->values[i] + (bits == 8 ? kByteMiddle : 1 << (bits - 1));
    }
};

// Reads a record. In an expanded one, codes are bytes and factors are floats. With `LevelBits`,
// codes are looked up, and become numbers of so many bits.
template <int Bits, bool Halves, int LevelBits = 0, bool IsExpanded = false>
struct CodedLayout {
    using Input = CodedInput;
    static constexpr int kBits = LevelBits ? LevelBits : Bits;
    // Only narrow sums make the arithmetic depend on how large the codes are.
    using Expanded = CodedLayout<!kNarrowSums || kBits == 8 ? 8 : kBits <= 5 ? 4 : 6, Halves, 0, true>;
    static constexpr int kTileRows = kCodedTileRows;
    static constexpr int kCodeBytes = (IsExpanded ? 8 : Bits) * 2 * kVectorBytes;

    static constexpr int factors(Coding coding) {
        return (1 + Halves) * (1 + coding.has_offsets);
    }

    // Where the units of a group lie in its record.
    static constexpr size_t units_at(Coding coding, int group) {
        return (group >> coding.unit_shift) * (1 + coding.has_offsets) * kVectorBytes;
    }

    static constexpr size_t head_bytes(Coding coding) {
        return !IsExpanded && has_units(coding) ? units_at(coding, kCodedGroups) : 0;
    }

    static constexpr size_t group_bytes(Coding coding) {
        const int count = factors(coding);
        const int vectors = IsExpanded                               ? 2 * count
                            : !has_units(coding)                     ? count
                            : coding.multiples == Multiples::bytes   ? (count + 1) / 2
                            : coding.multiples == Multiples::nibbles ? 1
                                                                     : 0;
        return kCodeBytes + vectors * kVectorBytes;
    }

    static constexpr size_t bytes(Coding coding, int columns) {
        return head_bytes(coding) + columns / kCodedSize * group_bytes(coding);
    }

    static INLINE Ints read_codes(const uint8_t* group, int quad, int side, const LevelTable& table) {
        constexpr Plane low = low_plane(IsExpanded ? 8 : Bits), high = high_plane(Bits);
        const auto words = [&](Plane plane) INLINED {
            return load<Words>(group + (2 * plane.step(quad) + side) * kVectorBytes);
        };
        Words codes = words(low) >> low.shift(quad) & low.mask();
        if constexpr (!IsExpanded && high.bits > 0) {
            const int up = low.bits - high.shift(quad);
            codes |= (up >= 0 ? words(high) << up : words(high) >> -up) & high.mask() << low.bits;
        }
        return LevelBits ? look_up(table.entries, Ints(codes)) : Ints(codes);
    }

    // Gives one factor of the group that lies `at` these bytes into each record, for both sides.
    template <int Vectors>
    static INLINE void read_factor(const uint8_t* const* records, size_t at, int group, Coding coding,
                                   int half, bool is_offset, Floats (&factor)[Vectors]) {
        const int first = 2 * (half * (1 + coding.has_offsets) + is_offset);
        const auto each = [&](auto read) INLINED {
            UNROLL for (int v = 0; v < Vectors; v++)
                factor[v] = read(records[v / 2] + at + kCodeBytes, first + v % 2, v);
        };
        const auto unit = [&](int v) INLINED {
            const int entry = 2 * is_offset + v % 2;
            return load_f16(records[v / 2] + units_at(coding, group) + entry * kVectorBytes / 2);
        };
        using Bytes = const uint8_t*;
        if (IsExpanded) {
            each([&](Bytes own, int entry, int) INLINED { return load(own + entry * kVectorBytes); });
        } else if (coding.multiples == Multiples::bytes) {
            each([&](Bytes own, int entry, int v) INLINED {
                const Words four = load<Words>(own + entry / 4 * kVectorBytes);
                return to_floats(Ints(four << (24 - entry % 4 * 8)) >> 24) * unit(v);
            });
        } else if (coding.multiples == Multiples::f16) {
            each([&](Bytes own, int entry, int) INLINED { return load_f16(own + entry * kVectorBytes / 2); });
        } else if (LevelBits && coding.multiples == Multiples::bf16) {
            each([&](Bytes own, int, int v) INLINED { return widen_bf16(load<Words>(own), v % 2); });
        } else if (Bits == 2 && coding.multiples == Multiples::nibbles) {
            each([&](Bytes own, int entry, int v) INLINED {
                return to_floats(Ints(load<Words>(own) >> 4 * entry & 15)) * unit(v);
            });
        } else {
            each([&](Bytes, int, int v) INLINED { return unit(v); });
        }
    }

    static void prepare(const Panels& panels, const float* values, int columns, Input* input) {
        typedef int16_t Shorts __attribute__((vector_size(kLanes * 2)));
        typedef int8_t Bytes __attribute__((vector_size(kLanes)));
        constexpr int kVectors = kCodedSize / kLanes;
        const Coding coding = panels.coding;
        const int middle = (coding.has_offsets ? 0 : 1 << (kBits - 1)) -
                           (kBits == 8 ? 128 - kByteMiddle : 0);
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
            constexpr int kRunQuads = kBits == 8 ? 1 : kBits == 6 ? 2 : 4;  // that fit 16 bits
            UNROLL for (int first = 0; first < kCodedQuads / 2; first += kRunQuads) {
                Ints runs[Rows][Vectors] = {};
                const auto run_weights = [&](int quad, int v) INLINED { return weights(first + quad, v); };
                const auto run_inputs = [&](int row) INLINED { return inputs(row) + 4 * first; };
                if constexpr (kBits == 8) {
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
        const LevelTable table(coding.levels, LevelBits);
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
                        return read_codes(tile.records[v / 2] + at, half * 4 + quad, v % 2, table);
                    },
                    [&](int row) INLINED { return inputs[row].codes + group * kCodedSize + half * 16; });
            };
            const auto finish = [&](int half) INLINED {
                Floats factor[kVectors];
                read_factor(tile.records, at, group, coding, half, false, factor);
                UNROLL for (int v = 0; v < kVectors; v++) {
                    UNROLL for (int row = 0; row < Rows; row++) {
                        sums[row][v] = multiply_add(to_floats(dots[row][v]),
                                                    factor[v] * inputs[row].scales[group], sums[row][v]);
                    }
                }
                if (LevelBits || !coding.has_offsets) return;
                read_factor(tile.records, at, group, coding, half, true, factor);
                add_outer_product(
                    sums, [&](int row) INLINED { return inputs[row].totals[half * kCodedGroups + group]; },
                    [&](int v) INLINED { return factor[v]; });
            };
            start(0), multiply(0);
            if (Halves) finish(0), start(1);
            multiply(1), finish(Halves);
        }
        for_each_sum<Rows, kVectors>(
            [&](int row, int v) INLINED { tile.sums[row * kVectors + v] = sums[row][v]; });
    }

    static void expand(const uint8_t* record, Coding coding, int columns, uint8_t* target) {
        const LevelTable table(coding.levels, LevelBits);
        const auto append = [&](auto vector) INLINED { store(target, vector), target += kVectorBytes; };
        size_t at = head_bytes(coding);
        for (int group = 0; group < columns / kCodedSize; group++, at += group_bytes(coding)) {
            UNROLL for (int i = 0; i < 2 * kCodedQuads; i++)
                append(read_codes(record + at, i / 2, i % 2, table));
            for (int half = 0; half <= Halves; half++) {
                for (int is_offset = 0; is_offset <= coding.has_offsets; is_offset++) {
                    Floats factor[2];
                    read_factor(&record, at, group, coding, half, is_offset, factor);
                    append(factor[0]), append(factor[1]);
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
        pack_factors(record + units_at(coding, index), group + kCodeBytes, coding, channel, source);
    }

    static void pack_factors(uint8_t* units, uint8_t* multiples, Coding coding, int channel,
                             const CodedGroup& source) {
        const auto store_half = [&](uint8_t* vector, float value) {
            uint16_t narrow[kLanes];
            store_f16(narrow, splat(value));
            store(vector + 2 * channel, narrow[0]);
        };
        uint8_t* word = multiples + channel % kLanes * 4;
        for (int i = 0; i < factors(coding); i++) {
            const int half = i / (1 + coding.has_offsets), is_offset = i % (1 + coding.has_offsets);
            const int side = channel / kLanes, entry = 2 * i + side;
            const int multiple = source.multiples[half][is_offset];
            const float unit = source.units[is_offset], whole = unit * multiple;
            if (has_units(coding)) store_half(units + is_offset * kVectorBytes, unit);
            switch (coding.multiples) {
                case Multiples::none: break;
                case Multiples::nibbles: word[i] = (word[i] & 0xf0 >> 4 * side) | multiple << 4 * side; break;
                case Multiples::bytes: word[entry / 4 * kVectorBytes + entry % 4] = multiple; break;
                case Multiples::f16: store_half(multiples + i * kVectorBytes, whole); break;
                case Multiples::bf16: store(word + 2 * side, uint16_t(load<uint32_t>(&whole) >> 16));
            }
        }
    }

    static void unpack(const uint8_t* record, Coding coding, int channel, int columns, float* output) {
        const LevelTable table(coding.levels, LevelBits);
        const int side = channel / kLanes, lane = channel % kLanes;
        const int middle = coding.has_offsets ? 0 : 1 << (kBits - 1);
        size_t at = head_bytes(coding);
        for (int group = 0; group < columns / kCodedSize; group++, at += group_bytes(coding)) {
            for (int quad = 0; quad < kCodedQuads; quad++) {
                const int half = Halves && quad >= kCodedQuads / 2;
                Floats scale[2], offset[2] = {};
                read_factor(&record, at, group, coding, half, false, scale);
                if (coding.has_offsets) read_factor(&record, at, group, coding, half, true, offset);
                uint32_t codes = read_codes(record + at, quad, side, table)[lane];
                if (kBits == 8 && kByteMiddle == 0) codes ^= 0x80808080;
                for (int byte = 0; byte < 4; byte++) {
                    const int code = codes >> 8 * byte & 0xff;
                    *output++ = (code - middle) * scale[side][lane] + offset[side][lane];
                }
            }
        }
    }
};

}  // namespace
