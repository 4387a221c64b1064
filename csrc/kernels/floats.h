// Weights that are floats. A record is a step for each column, or in `BF16Dot` for each pair.
#pragma once

#include "kernels/tile.h"

namespace {

void widen(const void* source, Format format, int count, float* output) {
    typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
    if (format == Format::f32) return void(std::memcpy(output, source, count * sizeof(float)));
    for_each_vector(count, [&](int offset, int lanes) INLINED {
        Narrow bits = {};
        std::memcpy(&bits, static_cast<const uint8_t*>(source) + 2 * size_t(offset), 2 * lanes);
        const Floats as_bf16 = Floats(__builtin_convertvector(bits, Words) << 16);
        store_first(output + offset, lanes, format == Format::f16 ? load_f16(&bits) : as_bf16);
    });
}

// `Step::kColumns` columns, with activations of 4 bytes in all, are multiplied at a time.
template <class Step>
struct FloatLayout {
    using Expanded = Step;
    static constexpr int kTileRows = kFloatTileRows;

    static INLINE size_t bytes(Coding, int columns) {
        return ceil_div(columns, Step::kColumns) * Step::kBytes;
    }

    template <int Rows, int Panels>
    static __attribute__((noinline)) void add(Tile& tile) {
        constexpr int kVectors = 2 * Panels, kTurnSteps = kTurnColumns / Step::kColumns;
        const int steps = ceil_div(tile.columns, Step::kColumns);
        Floats sums[Rows][kVectors];
        for_each_sum<Rows, kVectors>(
            [&](int row, int v) INLINED { sums[row][v] = tile.sums[row * kVectors + v]; });
        for (size_t first = 0; first < size_t(steps); first += kTurnSteps) {
            tile.prefetch<Panels>();
            const size_t end = smaller<size_t>(steps, first + kTurnSteps);
            _Pragma("GCC unroll 2") for (size_t i = first; i < end; i++) {
                add_words(
                    sums,
                    [&](int v) INLINED {
                        return Ints(Step::read(tile.records[v / 2] + i * Step::kBytes, v % 2));
                    },
                    [&](int row) INLINED {
                        return tile.inputs + row * sizeof(typename Step::Input) + 4 * i;
                    },
                    [](Floats sum, Ints w, Ints x) INLINED { return Step::step(sum, w, x); });
            }
        }
        for_each_sum<Rows, kVectors>(
            [&](int row, int v) INLINED { tile.sums[row * kVectors + v] = sums[row][v]; });
    }
};

// Weights as the checkpoint has them, times fp32 activations.
template <class Step, class Element>
struct Widened : FloatLayout<Step> {
    static constexpr int kColumns = 1, kBytes = kPanelWidth * sizeof(Element);

    struct alignas(kLineBytes) Input {
        float values[kBlockColumns];
        char spare_line;  // so that a tile's rows fall into different cache sets
    };

    static INLINE Floats step(Floats sums, Ints weights, Ints inputs) {
        return multiply_add(Floats(weights), Floats(inputs), sums);
    }

    static INLINE int place(int channel) { return sizeof(Element) * channel; }

    static void prepare(const Panels&, const float* values, int columns, Input* input) {
        std::memcpy(input->values, values, columns * sizeof(float));
    }

    static void pack(uint8_t* record, int channel, int columns, const uint8_t* source, Format) {
        record += Step::place(channel);
        UNROLL for (size_t k = 0; k < size_t(columns); k++)
            store(record + k * kBytes, load<Element>(source + k * sizeof(Element)));
    }

    static void unpack(const uint8_t* record, Coding, int channel, int columns, float* output) {
        for (int k = 0; k < columns; k++)
            output[k] = Step::read(record + k * kBytes, channel / kLanes)[channel % kLanes];
    }
};

struct F32 : Widened<F32, uint32_t> {
    static INLINE Floats read(const uint8_t* step, int side) {
        return load(step + side * kVectorBytes);
    }
};

struct F16 : Widened<F16, uint16_t> {
    static INLINE Floats read(const uint8_t* step, int side) {
        return load_f16(step + side * kVectorBytes / 2);
    }
};

struct BF16 : Widened<BF16, uint16_t> {
    static INLINE Floats read(const uint8_t* step, int side) {
        return widen_bf16(load<Words>(step), side);
    }
    static INLINE int place(int channel) { return bf16_place(channel); }
};

constexpr int kBF16TileColumns = 32;  // of AMX, to which a record is padded

struct alignas(kLineBytes) BF16Input {
    uint16_t values[kBlockColumns];
    char spare_line;
};

// Weights and activations are both rounded to bf16, and a lane holds two columns.
template <class Step>
struct BF16Layout : FloatLayout<Step> {
    using Input = BF16Input;
    static constexpr int kColumns = 2, kBytes = 2 * kVectorBytes;

    static INLINE size_t bytes(Coding coding, int columns) {
        return FloatLayout<Step>::bytes(coding, ceil_div(columns, kBF16TileColumns) * kBF16TileColumns);
    }

    static INLINE Ints read(const uint8_t* step, int side) {
        return load<Ints>(step + side * kVectorBytes);
    }

    static void prepare(const Panels&, const float* values, int columns, Input* input) {
        typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
        if (columns < kBlockColumns) *input = {};
        for_each_vector(columns, [&](int at, int lanes) INLINED {
            const Floats x = load_first(values + at, lanes);
            const Words nearest = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
            store(input->values + at,
                  __builtin_convertvector(x == x ? nearest : 0x7fc0 - Words{}, Narrow));
        });
    }

    static void pack(uint8_t* record, int channel, int columns, const uint8_t* source, Format as) {
        float values[kBlockColumns];
        Input rounded;
        widen(source, as, columns, values);
        prepare({}, values, columns, &rounded);
        for (int pair = 0; 2 * pair < columns; pair++)
            store(record + pair * kBytes + 4 * channel, load<uint32_t>(rounded.values + 2 * pair));
    }

    static void unpack(const uint8_t* record, Coding, int channel, int columns, float* output) {
        for (int k = 0; k < columns; k++) {
            const uint32_t bits = load<uint16_t>(record + k / 2 * kBytes + 4 * channel + k % 2 * 2);
            store(output + k, bits << 16);
        }
    }
};

// Without a bf16 instruction, in the order of AVX512-BF16's.
struct BF16Dot : BF16Layout<BF16Dot> {
    static INLINE Floats step(Floats sums, Ints weights, Ints inputs) {
        sums = multiply_add(widen_bf16(Words(weights), 1), widen_bf16(Words(inputs), 1), sums);
        return multiply_add(widen_bf16(Words(weights), 0), widen_bf16(Words(inputs), 0), sums);
    }
};

}  // namespace
