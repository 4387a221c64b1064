#include "runtime/source.h"

#include <algorithm>

#include "runtime/check.h"

namespace treadle {

DataType data_type(std::string_view name) {
    const size_t slash = std::min(name.find('/'), name.size());
    const auto& types = data_types();
    const auto found = std::find_if(types.begin(), types.end(), [&](const DataType& type) {
        return type.name == name.substr(0, slash);
    });
    check(found != types.end(), "there is no such data type");
    DataType type = *found;
    if (slash == name.size()) return type;
    int shift = 0;
    while (shift < 4 && name.substr(slash + 1) != std::to_string(kCodedSize << shift)) shift++;
    type.span = kCodedSize << shift;
    if (type.span < type.block_values) {
        if (has_units(type.coding)) type.coding.unit_shift = shift;
    } else {
        check(shift < 4 && type.block_values == kCodedSize && type.coding.multiples == Multiples::f16,
              "there is no such data type");
        type.coding.multiples = Multiples::none, type.coding.unit_shift = shift;
    }
    return type;
}

size_t DataType::row_bytes(int columns) const {
    check(columns % (span ? span : block_values) == 0, "a row must hold whole blocks");
    check(!grid || grid->size, "the type's grid is not set");
    if (is_cut()) return size_t(columns) / span * (block_bytes + 1);
    return size_t(columns) / block_values * block_bytes;
}

void set_grid(std::string_view name, const std::vector<uint16_t>& entries) {
    Grid* grid = data_type(name).grid;
    check(grid && entries.size() <= std::size(grid->entries), "the type has no such grid");
    std::copy(entries.begin(), entries.end(), grid->entries);
    grid->size = entries.size();
}

Coding common_coding(Coding left, Coding right) {
    Coding both = left;
    both.halves |= right.halves, both.has_offsets |= right.has_offsets;
    both.bits = std::max(left.bits, right.bits);
    if (left.levels != right.levels) both.bits = 8, both.levels = nullptr, both.grid = nullptr;
    // Below 8 bits, the kernels have halves for the same numbers of bits as GGUF.
    if (both.halves && (both.bits == 4 || both.bits == 5)) both.bits = 6;
    both.unit_shift = std::min(left.unit_shift, right.unit_shift);
    if (left.multiples != right.multiples) {
        both.multiples = has_units(left) && has_units(right) ? Multiples::bytes : Multiples::f16;
    }
    return both;
}

Coding coding_for(const std::vector<std::string>& type_names) {
    if (type_names.empty()) return {};
    Coding coding = data_type(type_names[0]).coding;
    for (const std::string& name : type_names)
        coding = common_coding(coding, data_type(name).coding);
    return coding;
}

static CodedGroup read_stored(const Kernels& kernels, const uint8_t* row, const DataType& type,
                              int index) {
    const int parts = type.block_values / kCodedSize;
    if (!type.is_cut())
        return read_block(kernels, row + size_t(index / parts) * type.block_bytes, type, index % parts);
    const int own = type.span / kCodedSize;
    const uint8_t* block = row + size_t(index / own) * (type.block_bytes + 1);
    return read_block(kernels, block, type, (block[type.block_bytes] * own + index % own) % parts);
}

CodedGroup read_group(const Kernels& kernels, const uint8_t* row, const DataType& type, int index,
                      Coding coding) {
    CodedGroup group = read_stored(kernels, row, type, index);
    if (type.coding.has_offsets || coding.levels) return group;
    int middle = 1 << (type.coding.bits - 1);
    if (type.coding.levels) {
        middle = 128;
        for (uint8_t& code : group.codes) code = middle + type.coding.levels->values[code];
    }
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
    const Coding& coding = type.coding;
    const int middle = coding.has_offsets ? 0 : 1 << (coding.bits - 1);
    for (int index = 0; index < columns / kCodedSize; index++) {
        const CodedGroup group = read_stored(kernels, row, type, index);
        for (int i = 0; i < kCodedSize; i++) {
            const int8_t* multiples = group.multiples[i / 16];
            const int code = group.codes[i];
            const int level = coding.levels ? coding.levels->values[code] : code - middle;
            *output++ = level * (group.units[0] * multiples[0]) + group.units[1] * multiples[1];
        }
    }
}

}  // namespace treadle
