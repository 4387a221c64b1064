#include "runtime/source.h"

#include <algorithm>
#include <cstring>

#include "runtime/check.h"

namespace treadle {

// Reads one group of a block. `part` counts the groups within the block.
struct BlockReader {
    const Kernels& kernels;
    const uint8_t* block;
    int part;
    Coding coding;
    CodedGroup group = {{}, {}, {{1, 1}, {1, 1}}};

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

    void set_units(float scale, float offset = 0) { group.units[0] = scale, group.units[1] = offset; }

    // Q4_0 to Q5_1: a scale, perhaps an offset, perhaps a word of fifth bits, then the nibbles.
    void read_small() {
        set_units(f16_at(0), coding.has_offsets ? f16_at(2) : 0);
        const uint8_t* fifth_bits = block + (coding.has_offsets ? 4 : 2);
        const uint8_t* nibbles = fifth_bits + (coding.bits == 5 ? 4 : 0);
        for (int i = 0; i < 16; i++)
            group.codes[i] = nibbles[i] & 15, group.codes[16 + i] = nibbles[i] >> 4;
        if (coding.bits == 4) return;
        for (int i = 0; i < kCodedSize; i++)
            group.codes[i] |= (fifth_bits[i / 8] >> i % 8 & 1) << 4;
    }

    void read_q8_0() {
        set_units(f16_at(0));
        for (int i = 0; i < kCodedSize; i++) group.codes[i] = block[2 + i] ^ 128;
    }

    void read_q2_k() {
        add_bits(16 + part / 4 * 32, part % 4 * 2, 2, 0);
        set_units(f16_at(80), -f16_at(82));
        for (int half = 0; half < 2; half++) {
            group.multiples[half][0] = block[2 * part + half] & 15;
            group.multiples[half][1] = block[2 * part + half] >> 4;
        }
    }

    void read_q3_k() {
        add_bits(32 + part / 4 * 32, part % 4 * 2, 2, 0);
        add_bits(0, part, 1, 2);
        set_units(f16_at(108));
        for (int half = 0; half < 2; half++) {
            const int i = 2 * part + half;
            const int low = block[96 + i % 8] >> i / 8 * 4 & 15,
                      high = block[104 + i % 4] >> i / 4 * 2 & 3;
            group.multiples[half][0] = (high << 4 | low) - 32;
        }
    }

    // Twelve bytes hold eight scales and eight offsets of 6 bits.
    void read_q4_or_q5_k() {
        const uint8_t* packed = block + 4;
        const auto six_bits = [&](int which) {
            if (part < 4) return packed[4 * which + part] & 63;
            return (packed[4 + part] >> 4 * which & 15) | packed[4 * which + part - 4] >> 6 << 4;
        };
        set_units(f16_at(0), -f16_at(2));
        for (auto& half : group.multiples) half[0] = six_bits(0), half[1] = six_bits(1);
        add_bits((coding.bits == 5 ? 48 : 16) + part / 2 * 32, part % 2 * 4, 4, 0);
        if (coding.bits == 5) add_bits(16, part, 1, 4);
    }

    void read_q6_k() {
        add_bits(part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 4, 0);
        add_bits(128 + part / 4 * 32, part % 4 * 2, 2, 4);
        set_units(f16_at(208));
        for (int half = 0; half < 2; half++) group.multiples[half][0] = block[192 + 2 * part + half];
    }
};

static constexpr DataType kDataTypes[] = {
    {"f32", 1, 4, Format::f32},
    {"f16", 1, 2, Format::f16},
    {"bf16", 1, 2, Format::bf16},
    {"q4_0", 32, 18, Format::coded, {4, false, false}, &BlockReader::read_small},
    {"q4_1", 32, 20, Format::coded, {4, false, true}, &BlockReader::read_small},
    {"q5_0", 32, 22, Format::coded, {5, false, false}, &BlockReader::read_small},
    {"q5_1", 32, 24, Format::coded, {5, false, true}, &BlockReader::read_small},
    {"q8_0", 32, 34, Format::coded, {8, false, false}, &BlockReader::read_q8_0},
    {"q2_k", 256, 84, Format::coded, {2, true, true, true}, &BlockReader::read_q2_k},
    {"q3_k", 256, 110, Format::coded, {3, true, false, true}, &BlockReader::read_q3_k},
    {"q4_k", 256, 144, Format::coded, {4, false, true, true}, &BlockReader::read_q4_or_q5_k},
    {"q5_k", 256, 176, Format::coded, {5, false, true, true}, &BlockReader::read_q4_or_q5_k},
    {"q6_k", 256, 210, Format::coded, {6, true, false, true}, &BlockReader::read_q6_k},
};

const DataType& data_type(std::string_view name) {
    for (const DataType& type : kDataTypes) {
        if (type.name == name) return type;
    }
    throw std::invalid_argument("there is no such data type");
}

size_t DataType::row_bytes(int columns) const {
    check(columns % block_values == 0, "a row must hold whole blocks");
    return size_t(columns) / block_values * block_bytes;
}

Coding common_coding(Coding left, Coding right) {
    // Below 8 bits, the kernels have halves for the same numbers of bits as GGUF.
    const int bits = std::max(left.bits, right.bits);
    const bool halves = left.halves || right.halves;
    return {halves && (bits == 4 || bits == 5) ? 6 : bits, halves,
            left.has_offsets || right.has_offsets, left.two_levels && right.two_levels};
}

Coding coding_for(const std::vector<std::string>& type_names) {
    Coding coding = {2, false, false, true};
    for (const std::string& name : type_names)
        coding = common_coding(coding, data_type(name).coding);
    return coding;
}

CodedGroup read_group(const Kernels& kernels, const uint8_t* row, const DataType& type, int index,
                      Coding coding) {
    const int parts = type.block_values / kCodedSize;
    const uint8_t* block = row + size_t(index / parts) * type.block_bytes;
    BlockReader reader = {kernels, block, index % parts, type.coding};
    (reader.*type.read_group)();
    CodedGroup& group = reader.group;
    if (type.coding.has_offsets) return group;
    const int middle = 1 << (type.coding.bits - 1);
    if (coding.has_offsets) {
        group.units[1] = -middle * group.units[0];
        for (auto& half : group.multiples) half[1] = half[0];
    } else {
        for (uint8_t& code : group.codes) code += (1 << (coding.bits - 1)) - middle;
    }
    return group;
}

void read_floats(const Kernels& kernels, const uint8_t* row, const DataType& type, int columns,
                 float* output) {
    if (type.is_float()) return kernels.widen(row, type.format, columns, output);
    for (int index = 0; index < columns / kCodedSize; index++) {
        const CodedGroup group = read_group(kernels, row, type, index, {8, true, true});
        for (int i = 0; i < kCodedSize; i++) {
            const int8_t* multiples = group.multiples[i / 16];
            *output++ = group.codes[i] * (group.units[0] * multiples[0]) + group.units[1] * multiples[1];
        }
    }
}

}  // namespace treadle
