// What the kernels offer. They are compiled once per instruction set, each time into one table.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kPageSize = 16;   // positions per KV page
constexpr int kBlockPages = 8;  // attention works in blocks that start at multiples of this
constexpr int kBlockSize = kBlockPages * kPageSize;
constexpr int kGroupSize = 64;  // values that are rotated together and share a scale
constexpr int kMaxLanes = 16;   // floats in the widest vector

constexpr int kStreamingRows = 2;  // a product of up to this many rows
constexpr int kMaxStreams = 4;     // reads this many panels side by side
constexpr int kCodedSize = 32;     // values in a group of weights that came already quantized

// How a matrix is packed. `coded` keeps the codes and scales of an already quantized checkpoint.
enum class Format { f32, f16, bf16, int8, int4, coded };

enum class Activation { none, silu, gelu_tanh, sigmoid };

// A coded weight is `code * scale + offset`.
struct Coding {
    int bits;          // 4, 5, 6 or 8
    bool halves;       // each half of a group has its own scale and offset
    bool has_offsets;  // if not, the middle code stands for zero

    bool operator==(Coding other) const {
        return bits == other.bits && halves == other.halves && has_offsets == other.has_offsets;
    }
};

struct CodedGroup {
    uint8_t codes[kCodedSize];
    float scales[2], offsets[2];
};

// A matrix in panels, each two vectors of output channels wide with a channel in every lane.
// No sum then crosses lanes, so a channel's sum has one order whatever the batch.
struct Panels {
    uint8_t* data;
    size_t panel_bytes;
    int columns;
    Format format;
    Coding coding;
};

// What a matrix's format and width come to.
struct PanelSizes {
    size_t bytes;
    size_t scratch_bytes;  // that a thread needs to multiply by it
    int input_groups;      // in a quantized row of its input; 0 if it takes floats
};

// One group of one row of activations: 64 values of 8 bits, or for coded weights 32 of 16 bits.
struct QuantizedGroup {
    int32_t words[16];
    int32_t sums[2];  // of the values, in the form that the tile needs for the weights' offset
    float scale;
};

struct Product {
    Panels weights;
    const float* bias;  // in panel order, or null
    Activation activation;
    bool gated;  // a panel holds gates and their values, and yields activation(gate) * value
    int rows;
    const float* input;  // for float weights
    size_t input_stride;
    const QuantizedGroup* quantized;  // for integer weights: [row / tile][group][row % tile]
    float* output;
    size_t output_stride;
};

struct Range {
    int first, end;
};

// Some query rows against one block of one KV head.
struct AttentionBlock {
    int rows;
    const float* const* queries;
    const Range* visible;  // per row, within the block and not empty
    int head_dim;
    const uint16_t* keys[kBlockPages];       // each [head_dim][kPageSize]
    const uint16_t* values[kBlockPages];     // each [kPageSize][padded(head_dim)]
    const uint16_t* next_keys[kBlockPages];  // only prefetched
};

// Consecutive tokens of one value head of a gated DeltaNet layer.
struct DeltaRun {
    int tokens, key_dim, value_dim;
    const float *queries, *keys, *values;
    size_t input_stride;
    const float *decays, *rates;  // one per token
    float* state;                 // key_dim rows of padded_state(value_dim), in the kernel's order
    float* output;
    size_t output_stride;
};

// These are static so that the linker cannot hand one instruction set's copy to another.
static constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }
static constexpr int padded(int width) { return ceil_div(width, kMaxLanes) * kMaxLanes; }

static constexpr int padded_state(int width) {
    return ceil_div(width, 4 * kMaxLanes) * 4 * kMaxLanes;
}

// A row's attention over some blocks: the weighted values, the top score, the sum of weights.
static constexpr int partial_size(int head_dim) { return padded(head_dim) + kMaxLanes; }

struct Kernels {
    const char* name;
    int lanes;
    int quantized_tile_rows;

    PanelSizes (*panel_sizes)(const Panels& panels);
    // These two take the float formats only.
    void (*widen)(const void* source, Format format, int count, float* output);
    void (*pack_row)(const Panels& panels, int channel, const void* source, Format format);
    void (*pack_coded)(const Panels& panels, int channel, int group, const CodedGroup& source);
    void (*unpack_row)(const Panels& panels, int channel, float* output);
    void (*quantize_row)(const Panels& panels, const float* input, QuantizedGroup* first_group);
    void (*multiply)(const Product& product, Range panels, uint8_t* scratch);

    // `left * left_scale + right * right_scale`
    void (*blend)(const float* left, float left_scale, const float* right, float right_scale,
                  int width, float* output);
    // `values * activation(gates)`
    void (*gate)(const float* values, const float* gates, Activation activation, int width,
                 float* output);
    void (*soft_cap)(float* values, float cap, int width);
    // An RMS norm, or with a bias a layer norm.
    void (*normalize)(const float* input, const float* weight, const float* bias, float eps,
                      int width, float* output);
    void (*rotate_head)(float* head, const float* cosines, const float* sines, int pairs);

    // `silu(sum of rows[tap] * weights[tap])`
    void (*convolve)(const float* const* rows, const float* weights, int taps, int width,
                     float* output);
    void (*delta_rule)(const DeltaRun& run);

    void (*store_head)(const float* key, const float* value, int head_dim, int slot, uint16_t* keys,
                       uint16_t* values);
    void (*attend_block)(const AttentionBlock& block, float scale, float* partials);
    void (*merge_partials)(float* totals, const float* partials, int rows, int head_dim);
    void (*finish_attention)(const float* total, int head_dim, float* output);

    // The first index of the largest value, or -1 if any is NaN.
    int (*argmax)(const float* values, int count);
    // Writes exp((value - top) * scale) and returns the sum.
    float (*exponentiate)(const float* values, int count, float top, float scale, float* output);
};

}  // namespace treadle
