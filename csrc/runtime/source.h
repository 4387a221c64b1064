// A checkpoint's values, as they lie in its file.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace treadle {

// The float types, then GGUF's block types.
enum class DataType { f32, f16, bf16, q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k };

inline bool is_float(DataType type) { return type <= DataType::bf16; }

// The one coding that can hold the codes of all these block types.
Coding coding_for(const std::vector<DataType>& types);

size_t row_bytes(DataType type, int columns);

// Columns 32 * group and on of a row of blocks.
CodedGroup read_group(const Kernels& kernels, const uint8_t* row, DataType type, int group,
                      Coding coding);

// 32 floats in the coding of Q8_0.
CodedGroup encode_group(const float* values);

void read_floats(const Kernels& kernels, const uint8_t* row, DataType type, int columns,
                 float* output);

}  // namespace treadle
