// What the kernels offer. They are compiled once per instruction set, each time into one table.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle {

constexpr int kPageSize = 16;   // positions per KV page
constexpr int kBlockPages = 8;  // attention works in blocks that start at multiples of this
constexpr int kBlockSize = kBlockPages * kPageSize;
constexpr int kMaxLanes = 16;  // floats in the widest vector

constexpr int kBlockColumns = 256;  // a product takes this many columns at a time
constexpr int kStreamingRows = 2;   // one of up to this many rows
constexpr int kMaxStreams = 4;      // reads up to this many panels side by side
constexpr int kOverreadRows = 32;   // a tile may read so far past a product's last row of input
constexpr int kCodedSize = 32;      // values in a group of weights that came already quantized

// How a matrix is packed. `bf16_dot` rounds the activations to bf16 too. `coded` keeps the codes
// and scales of an already quantized checkpoint.
enum class Format { f32, f16, bf16, bf16_dot, int8, int4, coded };

enum class Activation { none, silu, gelu_tanh, sigmoid, clamped_swiglu, gelu, tanh, relu };

// What each group holds of a scale or an offset. The first three multiply a unit.
enum class Multiples : uint8_t { none, nibbles, bytes, f16, bf16 };

// What the codes of a type with uneven steps stand for.
struct Levels {
    int8_t values[16];
    bool are_small;  // all lie within 15 of zero
};

// The runs of codes that a type allows. An entry has eight of 2 bits, or four of 3 bits in nibbles.
struct Grid {
    alignas(64) uint16_t entries[2048];
    int size;
};

constexpr int kGridShifts[4] = {0, 8, 4, 12};  // of those nibbles

// A coded weight is `code * scale + offset`, or with levels `levels[code] * scale`.
struct Coding {
    uint8_t bits;      // 2 to 6, or 8
    bool halves;       // each half of a group has its own scale and offset
    bool has_offsets;  // if not, the middle code stands for zero
    Multiples multiples;
    uint8_t unit_shift;  // 2 to this power of groups share their f16 units
    const Levels* levels;
    const Grid* grid;  // a quad of 4-bit codes is kept as an index into this, and four signs

    bool operator==(const Coding& other) const {
        return bits == other.bits && halves == other.halves && has_offsets == other.has_offsets &&
               multiples == other.multiples && unit_shift == other.unit_shift &&
               levels == other.levels && grid == other.grid;
    }
};

struct CodedGroup {
    uint8_t codes[kCodedSize];
    float units[2];                         // of the scale and of the offset
    int8_t multiples[2][2];                 // [half][is_offset]
    uint16_t grid_indices[kCodedSize / 4];  // if the type has a grid of quads
};

// A matrix in panels, each two vectors of output channels wide with a channel in every lane.
// No sum then crosses lanes, so a channel's sum has one order whatever the batch.
struct Panels {
    uint8_t* data;
    size_t panel_bytes;
    int columns;
    Format format;
    Coding coding;
    int passes;  // of integer formats: 2 gives the activations 16 bits, as two rows of 8
};

// What a matrix's format and width come to.
struct PanelSizes {
    size_t bytes;
    size_t input_bytes;  // of one block of one prepared row
};

constexpr int kRankUnit = 8;  // an adapter's ranks are projected so many at a time

// The ranks of an adapter that reach one vector of a matrix's channels.
struct RankRun {
    uint32_t first_step;  // a step is a vector with two ranks of bf16 in each lane
    uint16_t first_rank, steps;
};

// What one row's LoRA adapter adds to a product, before the activation.
struct LowRankRow {
    const RankRun* runs;  // null if it has none
    const uint32_t* steps;
    const float* hidden;  // the row's projection to the adapter's ranks
};

struct Product {
    Panels weights;
    const float* bias;  // in panel order, or null
    Activation activation;
    bool gated;  // a panel holds gates and their values, and yields activation(gate) * value
    int rows;
    const uint8_t* inputs;  // prepared: [block][row]
    size_t block_stride;
    float* output;
    size_t output_stride;
    const LowRankRow* low_rank = nullptr;  // for each row
};

struct Range {
    int first, end;
};

constexpr int kMaxHeadDim = 4096;
constexpr float kLog2E = 1.44269504f;

// How keys and values are kept. The integer formats have a scale for each token and head.
enum class KvFormat { float16, int16, int8 };

// Some query rows against one block of one KV head.
struct AttentionBlock {
    int rows, head_dim;
    const float* queries;  // from `prepare_query`, `partial_size` apart
    const Range* visible;  // per row, within the block and not empty; null if all see all
    const uint8_t* pages[kBlockPages];
    const uint8_t* next_pages[kBlockPages];  // only prefetched
};

// What differs with the KV format.
struct AttentionKernels {
    void (*store_head)(const float* key, const float* value, int head_dim, int slot, uint8_t* page);
    void (*prepare_query)(const float* query, int head_dim, float scale, float* prepared);
    // Merges the block into each row's partial result.
    void (*attend_block)(const AttentionBlock& block, float* partials);
    // `sink` is a score that joins the softmax and has no value, or minus infinity.
    void (*finish)(float* partial, int head_dim, float sink, float* output);
};

constexpr int kMaxTextHeadDim = 512;
constexpr int kTextQueries = 48;  // a multiple of what a tile holds

// One query head of a whole text. Each pointer is to the text's first row.
struct TextHead {
    const float *queries, *keys, *values;
    size_t stride;
    int head_dim, length;
    int behind, ahead;  // how far a query sees
    float scale;
    // Null, or added to the scores' base 2 logarithms. The index is the query's position less the
    // key's, and may lie up to `kTextQueries` past the text.
    const float* biases;
    float* output;
    size_t output_stride;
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
static constexpr bool has_units(const Coding& coding) { return coding.multiples < Multiples::f16; }
static constexpr int padded(int width) { return ceil_div(width, kMaxLanes) * kMaxLanes; }

static constexpr int padded_state(int width) {
    return ceil_div(width, 4 * kMaxLanes) * 4 * kMaxLanes;
}

// One head's scales, if it has any, then its keys, then its values.
static constexpr int kv_page_bytes(KvFormat format, int head_dim) {
    const int scale = format == KvFormat::float16 ? 0 : 2, code = format == KvFormat::int8 ? 1 : 2;
    return 2 * kPageSize * (scale + code * padded(head_dim));
}

// A row's attention over some blocks: the weighted values, each lane's sum of weights, and the
// top score, to which both are relative.
static constexpr int top_score_at(int head_dim) { return padded(head_dim) + kMaxLanes; }
static constexpr int partial_size(int head_dim) { return top_score_at(head_dim) + kMaxLanes; }

struct Kernels {
    const char* name;
    int lanes;

    PanelSizes (*panel_sizes)(const Panels& panels);
    // These two take the float formats only.
    void (*widen)(const void* source, Format format, int count, float* output);
    void (*pack_row)(const Panels& panels, int channel, const void* source, Format format);
    void (*pack_coded)(const Panels& panels, int channel, int group, const CodedGroup& source);
    void (*unpack_row)(const Panels& panels, int channel, float* output);
    // Puts a row of activations into the form that the format multiplies.
    void (*prepare_row)(const Panels& panels, const float* row, uint8_t* input, size_t block_stride);
    void (*multiply)(const Product& product, Range panels);
    // `kRankUnit` dot products. For each vector of the row, `steps` has one for each pair of ranks.
    void (*project)(const uint32_t* steps, const float* row, int width, float* output);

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

    // `activation(sum of rows[tap] * weights[tap])`
    void (*convolve)(const float* const* rows, const float* weights, int taps, int width,
                     Activation activation, float* output);
    void (*delta_rule)(const DeltaRun& run);

    AttentionKernels attention[3];  // by KvFormat
    void (*merge_partials)(float* totals, const float* partials, int rows, int head_dim);
    void (*attend_text)(const TextHead& head, Range queries);

    // The first index of the largest value, or -1 if any is NaN.
    int (*argmax)(const float* values, int count);
    // Writes exp((value - top) * scale) and returns the sum.
    float (*exponentiate)(const float* values, int count, float top, float scale, float* output);
};

}  // namespace treadle
