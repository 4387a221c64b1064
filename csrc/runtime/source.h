// A checkpoint's values, as they lie in its file.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace treadle {

struct BlockReader;

// A float type or a block type. blocks.cpp has the table of them.
struct DataType {
    std::string_view name;
    int block_values, block_bytes;
    Format format;  // that holds it without loss
    Coding coding;
    void (BlockReader::*read_group)();
    Grid* grid;
    int span;  // the number after a slash in its name: see backends/formats.py

    bool is_float() const { return format != Format::coded; }
    bool is_cut() const { return span && span < block_values; }
    size_t row_bytes(int columns) const;
};

const std::vector<DataType>& data_types();
DataType data_type(std::string_view name);

// Grids are data of the format, which Python takes from the gguf package.
void set_grid(std::string_view name, const std::vector<uint16_t>& entries);

// One group of a block, with the codes as the file has them.
CodedGroup read_block(const Kernels& kernels, const uint8_t* block, const DataType& type, int part);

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
