// A checkpoint's values, as they lie in its file.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace treadle {

struct BlockReader;

// A float type, or one of GGUF's block types. The table of them is in source.cpp.
struct DataType {
    std::string_view name;
    int block_values, block_bytes;
    Format format;  // that holds it without loss
    Coding coding;  // with the bits that the file has
    void (BlockReader::*read_group)();

    bool is_float() const { return format != Format::coded; }
    size_t row_bytes(int columns) const;
};

const DataType& data_type(std::string_view name);

// The narrowest coding that holds the codes of both.
Coding common_coding(Coding left, Coding right);

// The narrowest that the kernels have for all of these types.
Coding coding_for(const std::vector<std::string>& type_names);

// Columns 32 * group and on of a row of blocks.
CodedGroup read_group(const Kernels& kernels, const uint8_t* row, const DataType& type, int group,
                      Coding coding);

void read_floats(const Kernels& kernels, const uint8_t* row, const DataType& type, int columns,
                 float* output);

}  // namespace treadle
