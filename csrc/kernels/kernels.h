// What the kernels offer. They are compiled once per instruction set, each time into one table.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kPageSize = 16;    // positions per KV page
constexpr int kBlockPages = 8;   // attention works in blocks that start at multiples of this
constexpr int kBlockSize = kBlockPages * kPageSize;
constexpr int kGroupSize = 64;   // values that are rotated together and share a scale
constexpr int kMaxLanes = 16;    // floats in the widest vector

// The first three are also the types that a checkpoint may hold.
enum class Format { f32, f16, bf16, int8, int4 };

// A matrix in panels, each two vectors of output channels wide with a channel in every lane.
// No sum then crosses lanes, so a channel's sum has one order whatever the batch.
struct Panels {
    uint8_t* data;
    size_t panel_bytes;
    int columns;
    Format format;
};

// One group of one row of activations, in 8 bits.
struct QuantizedGroup {
    int32_t quads[kGroupSize / 4];
    int32_t start[2];  // first values of the sums, which cancel the weights' unsigned offset
    float scale;
};

struct Product {
    Panels weights;
    const float* bias;  // in panel order, or null
    bool gated;         // a panel holds gates and their values, and yields silu(gate) * value
    int rows;
    const float* input;  // for float weights
    size_t input_stride;
    const QuantizedGroup* quantized;  // for integer weights: [row / tile][group][row % tile]
    float* output;
    size_t output_stride;
};

// Some query rows against one block of one KV head.
struct AttentionBlock {
    int rows;
    const float* const* queries;
    const int* visible;  // per row, from 1 to kBlockSize positions
    int head_dim;
    const uint16_t* keys[kBlockPages];       // each [head_dim][kPageSize]
    const uint16_t* values[kBlockPages];     // each [kPageSize][padded(head_dim)]
    const uint16_t* next_keys[kBlockPages];  // only prefetched
};

// These are static so that the linker cannot hand one instruction set's copy to another.
static constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
static constexpr int padded(int width) { return ceil_div(width, kMaxLanes) * kMaxLanes; }

// A row's attention over some blocks: the weighted values, the top score, the sum of weights.
static constexpr int partial_size(int head_dim) { return padded(head_dim) + kMaxLanes; }

struct Kernels {
    const char* name;
    int lanes;
    int quantized_tile_rows;

    size_t (*panel_bytes)(Format format, int columns);
    void (*widen)(const void* source, Format format, int count, float* output);
    void (*pack_row)(const Panels& panels, int channel, const void* source, Format format);
    void (*unpack_row)(const Panels& panels, int channel, float* output);
    void (*quantize_row)(const float* input, int width, QuantizedGroup* first_group);
    // `scratch` has room for an int8 panel.
    void (*multiply_panel)(const Product& product, int panel, uint8_t* scratch);

    void (*add)(const float* left, const float* right, int width, float* output);
    void (*rms_norm)(const float* input, const float* weight, float eps, int width, float* output);
    void (*rotate_head)(float* head, const float* cosines, const float* sines, int pairs);

    void (*store_head)(const float* key, const float* value, int head_dim, int slot,
                       uint16_t* keys, uint16_t* values);
    void (*attend_block)(const AttentionBlock& block, float scale, float* partials);
    void (*merge_partials)(float* totals, const float* partials, int rows, int head_dim);
    void (*finish_attention)(const float* total, int head_dim, float* output);

    // The first index of the largest value, or -1 if any is NaN.
    int (*argmax)(const float* values, int count);
    // Writes exp((value - top) * scale) and returns the sum.
    float (*exponentiate)(const float* values, int count, float top, float scale, float* output);
};

}  // namespace treadle
