#include "runtime/source.h"

#include <algorithm>
#include <cstring>

#include "runtime/check.h"

namespace treadle {
namespace {

struct BlockType {
    int values, bytes;
    Coding coding;  // with the bits that the file has
};

BlockType describe(DataType type) {
    switch (type) {
        case DataType::f32: return {1, 4, {}};
        case DataType::q4_0: return {32, 18, {4, false, false}};
        case DataType::q4_1: return {32, 20, {4, false, true}};
        case DataType::q5_0: return {32, 22, {5, false, false}};
        case DataType::q5_1: return {32, 24, {5, false, true}};
        case DataType::q8_0: return {32, 34, {8, false, false}};
        case DataType::q2_k: return {256, 84, {2, true, true}};
        case DataType::q3_k: return {256, 110, {3, true, false}};
        case DataType::q4_k: return {256, 144, {4, false, true}};
        case DataType::q5_k: return {256, 176, {5, false, true}};
        case DataType::q6_k: return {256, 210, {6, true, false}};
        default: return {1, 2, {}};
    }
}

// Reads one group of a block. `part` counts the groups within the block.
struct BlockReader {
    const Kernels& kernels;
    const uint8_t* block;
    int part;
    CodedGroup group = {};

    float f16_at(int offset) const {
        float value;
        kernels.widen(block + offset, Format::f16, 1, &value);
        return value;
    }

    // Each of 32 bytes gives one code `bits` more bits, from `shift` on, at `place`.
    void add_bits(int offset, int shift, int bits, int place) {
        for (int i = 0; i < kCodedSize; i++) {
            group.codes[i] |= (block[offset + i] >> shift & ((1 << bits) - 1)) << place;
        }
    }

    void set_both(float scale, float offset) {
        group.scales[0] = group.scales[1] = scale;
        group.offsets[0] = group.offsets[1] = offset;
    }

    // Q4_0 to Q5_1: a scale, perhaps an offset, perhaps a word of fifth bits, then the nibbles.
    void read_small(Coding coding) {
        set_both(f16_at(0), coding.has_offsets ? f16_at(2) : 0);
        const uint8_t* fifth_bits = block + (coding.has_offsets ? 4 : 2);
        const uint8_t* nibbles = fifth_bits + (coding.bits == 5 ? 4 : 0);
        for (int i = 0; i < 16; i++)
            group.codes[i] = nibbles[i] & 15, group.codes[16 + i] = nibbles[i] >> 4;
        if (coding.bits == 4) return;
        for (int i = 0; i < kCodedSize; i++)
            group.codes[i] |= (fifth_bits[i / 8] >> i % 8 & 1) << 4;
    }

    void read_q8_0() {
        set_both(f16_at(0), 0);
        for (int i = 0; i < kCodedSize; i++) group.codes[i] = block[2 + i] ^ 128;
    }

    void read_q2_k() {
        add_bits(16 + part / 4 * 32, part % 4 * 2, 2, 0);
        for (int half = 0; half < 2; half++) {
            group.scales[half] = f16_at(80) * (block[2 * part + half] & 15);
            group.offsets[half] = -f16_at(82) * (block[2 * part + half] >> 4);
        }
    }

    void read_q3_k() {
        add_bits(32 + part / 4 * 32, part % 4 * 2, 2, 0);
        add_bits(0, part, 1, 2);
        for (int half = 0; half < 2; half++) {
            const int i = 2 * part + half;
            const int low = block[96 + i % 8] >> i / 8 * 4 & 15,
                      high = block[104 + i % 4] >> i / 4 * 2 & 3;
            group.scales[half] = f16_at(108) * ((high << 4 | low) - 32);
        }
    }

    // Twelve bytes hold eight scales and eight offsets of 6 bits.
    void read_q4_or_q5_k(int bits) {
        const uint8_t* packed = block + 4;
        const auto six_bits = [&](int which) {
            if (part < 4) return packed[4 * which + part] & 63;
            return (packed[4 + part] >> 4 * which & 15) | packed[4 * which + part - 4] >> 6 << 4;
        };
        set_both(f16_at(0) * six_bits(0), -f16_at(2) * six_bits(1));
        add_bits((bits == 5 ? 48 : 16) + part / 2 * 32, part % 2 * 4, 4, 0);
        if (bits == 5) add_bits(16, part, 1, 4);
    }

    void read_q6_k() {
        add_bits(part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 4, 0);
        add_bits(128 + part / 4 * 32, part % 4 * 2, 2, 4);
        for (int half = 0; half < 2; half++) {
            group.scales[half] = f16_at(208) * int8_t(block[192 + 2 * part + half]);
        }
    }
};

}  // namespace

Coding coding_for(const std::vector<DataType>& types) {
    Coding common = {4, false, false};
    for (DataType type : types) {
        check(!is_float(type), "floats have no coding");
        const Coding own = describe(type).coding;
        common = {std::max(common.bits, own.bits), common.halves || own.halves,
                  common.has_offsets || own.has_offsets};
    }
    return common;
}

size_t row_bytes(DataType type, int columns) {
    const BlockType block = describe(type);
    check(columns % block.values == 0, "a row must hold whole blocks");
    return size_t(columns) / block.values * block.bytes;
}

CodedGroup read_group(const Kernels& kernels, const uint8_t* row, DataType type, int index,
                      Coding coding) {
    const BlockType block = describe(type);
    const int parts = block.values / kCodedSize;
    BlockReader reader = {kernels, row + size_t(index / parts) * block.bytes, index % parts};
    switch (type) {
        case DataType::q8_0: reader.read_q8_0(); break;
        case DataType::q2_k: reader.read_q2_k(); break;
        case DataType::q3_k: reader.read_q3_k(); break;
        case DataType::q4_k:
        case DataType::q5_k: reader.read_q4_or_q5_k(block.coding.bits); break;
        case DataType::q6_k: reader.read_q6_k(); break;
        default: reader.read_small(block.coding);
    }
    CodedGroup& group = reader.group;
    if (block.coding.has_offsets) return group;
    const int middle = 1 << (block.coding.bits - 1);
    if (coding.has_offsets) {
        for (int half = 0; half < 2; half++) group.offsets[half] = -middle * group.scales[half];
    } else {
        for (uint8_t& code : group.codes) code += (1 << (coding.bits - 1)) - middle;
    }
    return group;
}

CodedGroup encode_group(const float* values) {
    int32_t bits[kCodedSize], top_bits = 0;  // as integers, so that a NaN is the largest
    std::memcpy(bits, values, sizeof bits);
    for (int32_t each : bits) top_bits = std::max(top_bits, each & 0x7fffffff);
    float top;
    std::memcpy(&top, &top_bits, sizeof top);
    CodedGroup group = {{}, {top / 127, top / 127}, {}};
    if (!(top > 1e-30f && top < 1e30f)) return group;
    for (int i = 0; i < kCodedSize; i++) group.codes[i] = int(values[i] * (127 / top) + 128.5f);
    return group;
}

void read_floats(const Kernels& kernels, const uint8_t* row, DataType type, int columns,
                 float* output) {
    if (is_float(type)) return kernels.widen(row, Format(type), columns, output);
    for (int index = 0; index < columns / kCodedSize; index++) {
        const CodedGroup group = read_group(kernels, row, type, index, {8, true, true});
        for (int i = 0; i < kCodedSize; i++) {
            *output++ = group.codes[i] * group.scales[i / 16] + group.offsets[i / 16];
        }
    }
}

}  // namespace treadle
