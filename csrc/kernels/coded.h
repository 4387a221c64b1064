// Weights that came already quantized, as in a GGUF file.
//
// They cannot be rotated without rounding them again, so they keep their codes, and the
// activations get 16 bits to cope with their outliers. A record covers 32 columns: one step of two
// vectors per bit of the codes, then f16 scales and offsets. A lane's halves hold a pair of
// columns.
#pragma once

#include "kernels/math.h"

namespace {

INLINE int coded_record_bytes(Coding coding) {
    return (2 * coding.bits + (1 + coding.halves) * (1 + coding.has_offsets)) * kVectorBytes;
}

template <class Body>
INLINE void with_bits(int bits, Body body) {
    if (bits == 4) body(Count<4>{});
    else if (bits == 5) body(Count<5>{});
    else if (bits == 6) body(Count<6>{});
    else body(Count<8>{});
}

// Codes of 5 or 6 bits lie in two planes: their low 4 bits, and the rest.
struct Plane {
    int first_step, bits;

    constexpr int step(int pair) const { return first_step + pair * bits / 16; }
    constexpr int shift(int pair) const { return pair * bits % 16; }
    constexpr uint32_t mask() const { return ((1 << bits) - 1) * 0x10001; }
};

constexpr Plane low_plane(int bits) { return {0, bits == 8 ? 8 : 4}; }
constexpr Plane high_plane(int bits) { return {4, bits - low_plane(bits).bits}; }

template <int Bits>
INLINE Ints read_codes(const uint8_t* record, int pair, int side) {
    const auto read = [&](Plane plane) {
        const Words words = load<Words>(record + (2 * plane.step(pair) + side) * kVectorBytes);
        return Ints(words >> plane.shift(pair) & plane.mask());
    };
    if constexpr (high_plane(Bits).bits == 0) return read(low_plane(Bits));
    else return read(low_plane(Bits)) | read(high_plane(Bits)) << 4;
}

INLINE int scales_at(Coding coding, int half) {
    return (2 * coding.bits + (coding.halves ? half : 0) * (1 + coding.has_offsets)) * kVectorBytes;
}

struct Affine {
    Floats scale, offset;
};

INLINE Affine read_affine(const uint8_t* record, Coding coding, int half, int side) {
    const uint8_t* scales = record + scales_at(coding, half) + side * kVectorBytes / 2;
    const Floats scale = load_f16(scales);
    if (coding.has_offsets) return {scale, load_f16(scales + kVectorBytes)};
    return {scale, scale * -float(1 << (coding.bits - 1))};
}

void pack_coded(const Panels& panels, int channel, int group, const CodedGroup& source) {
    const Coding coding = panels.coding;
    const int lane = channel % kPanelWidth;
    uint8_t* record = panels.data + channel / kPanelWidth * panels.panel_bytes +
                      size_t(group) * coded_record_bytes(coding);
    with_bits(coding.bits, [&](auto bits) {
        constexpr Plane low = low_plane(bits.value), high = high_plane(bits.value);
        uint32_t steps[bits.value] = {};
        UNROLL for (int pair = 0; pair < kCodedSize / 2; pair++) {
            const uint32_t codes = source.codes[2 * pair] | source.codes[2 * pair + 1] << 16;
            steps[low.step(pair)] |= (codes & low.mask()) << low.shift(pair);
            if constexpr (high.bits > 0)
                steps[high.step(pair)] |= (codes >> 4 & high.mask()) << high.shift(pair);
        }
        UNROLL for (int step = 0; step < bits.value; step++) {
            store(record + step * 2 * kVectorBytes + 4 * lane, steps[step]);
        }
    });
    uint16_t narrow[kLanes];
    store_f16(narrow,
              Floats{source.scales[0], source.scales[1], source.offsets[0], source.offsets[1]});
    for (int half = 0; half <= coding.halves; half++) {
        uint8_t* scale = record + scales_at(coding, half) + 2 * lane;
        store(scale, narrow[half]);
        if (coding.has_offsets) store(scale + kVectorBytes, narrow[2 + half]);
    }
}

void unpack_coded(const uint8_t* record, Coding coding, int channel, int columns, float* output) {
    const int side = channel / kLanes, lane = channel % kLanes;
    for (int first = 0; first < columns;
         first += kCodedSize, record += coded_record_bytes(coding)) {
        for (int pair = 0; pair < kCodedSize / 2; pair++) {
            const Affine affine = read_affine(record, coding, pair / (kCodedSize / 4), side);
            int codes = 0;
            with_bits(coding.bits,
                      [&](auto bits) { codes = read_codes<bits.value>(record, pair, side)[lane]; });
            *output++ = (codes & 0xffff) * affine.scale[lane] + affine.offset[lane];
            *output++ = (codes >> 16) * affine.scale[lane] + affine.offset[lane];
        }
    }
}

// The sums are floats: those of the two halves, or 0 and that of the whole group.
void quantize_finely(const float* input, int width, bool halves, QuantizedGroup* target) {
    typedef int16_t Narrow __attribute__((vector_size(kLanes * 2)));
    for (int first = 0; first < width; first += kCodedSize, target += kQuantizedTileRows) {
        Ints top = {};  // as integers, so that a NaN is the largest and spreads
        UNROLL for (int at = 0; at < kCodedSize; at += kLanes) {
            top = larger(top, load<Ints>(input + first + at) & 0x7fffffff);
        }
        const int32_t top_bits = largest_lane(top);
        target->scale = load<float>(&top_bits) / 32767;
        const float inverse = target->scale > 1e-35f ? 1 / target->scale : 0;
        Ints sums[2] = {};
        UNROLL for (int at = 0; at < kCodedSize; at += kLanes) {
            const Ints codes =
                Ints(Words(load(input + first + at) * inverse + kRounder) << 16) >> 16;
            store(target->words + at / 2, __builtin_convertvector(codes, Narrow));
            sums[halves ? 2 * at / kCodedSize : 1] += codes;
        }
        UNROLL for (int half = 0; half < 2; half++)
            store(&target->sums[half], float(sum_lanes(sums[half])));
    }
}

}  // namespace
