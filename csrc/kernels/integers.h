// Weights that Treadle quantizes itself, times 8-bit activations.
//
// For each span a record has a vector of the channels' scales, and then steps of two vectors with
// four bytes per channel. On AVX-512, one side of 16 such steps is a tile of AMX.
#pragma once

#include "kernels/floats.h"
#include "kernels/quantize.h"

namespace {

struct Int8;

template <class Codec, int Bits>
struct IntegerLayout {
    using Expanded = Int8;
    static constexpr int kTileRows = kIntegerTileRows;
    static constexpr int kSpans = kBlockColumns / kSpanColumns;
    static constexpr int kRunColumns = kNarrowSums ? 4 * kRunLanes : kSpanColumns;

    struct alignas(kLineBytes) Input {
        int8_t codes[kBlockColumns];
        float scales[kSpans];
        int32_t starts[kBlockColumns / kRunColumns];
    };

    static constexpr size_t code_bytes(size_t columns) { return columns * kPanelWidth * Bits / 8; }

    static constexpr size_t bytes(Coding, int columns) {
        return ceil_div(columns, kSpanColumns) * kVectorBytes +
               code_bytes(ceil_div(columns, kGroupColumns) * kGroupColumns);
    }

    static constexpr size_t kSpanBytes = bytes({}, kSpanColumns);

    // A second pass holds what the first has rounded off.
    static INLINE void prepare_span(int passes, const float* values, int first, int columns,
                                    Input* input) {
        Span span(values + first, columns);
        span.rotate();
        for (int pass = 0;;) {
            const float scale = span.scale(true);
            Codes codes;
            codes.round(span, scale);
            codes.write_quads(input[pass].codes + first);
            input[pass].scales[first / kSpanColumns] = scale / span.rotated_size();
            codes.write_starts(input[pass].starts + first / kRunColumns);
            if (++pass == passes) return;
            for (int i = 0; i < span.vectors; i++) span.values[i] -= to_floats(codes.values[i]) * scale;
        }
    }

    // A span whose size is a constant stays in registers.
    static void prepare(const Panels& panels, const float* values, int columns, Input* input) {
        int first = 0;
        for (; first + kSpanColumns <= columns; first += kSpanColumns)
            prepare_span(panels.passes, values, first, kSpanColumns, input);
        if (columns - first == kSpanColumns / 2) prepare_span(panels.passes, values, first, kSpanColumns / 2, input);
        else if (first < columns) prepare_span(panels.passes, values, first, columns - first, input);
    }

    // The one float step after a span's exact sum, whichever instructions made that.
    static INLINE void add_scaled(Floats& sum, Ints dot, const uint8_t* span, int side, float scale) {
        sum = multiply_add(to_floats(dot), widen_bf16(load<Words>(span), side) * scale, sum);
    }

    template <int Rows, int Panels>
    static __attribute__((noinline)) void add(Tile& tile) {
        constexpr int kVectors = 2 * Panels;
        constexpr int kColumns = kNarrowSums ? kRunColumns : kTurnColumns;  // in one go
        const Input* inputs = reinterpret_cast<const Input*>(tile.inputs);
        const size_t columns = padded_span(tile.columns);
        for (size_t span = 0; span * kSpanColumns < columns; span++) {
            const auto record = [&](int v) INLINED { return tile.records[v / 2] + span * kSpanBytes; };
            Ints dots[Rows][kVectors], runs[Rows][kVectors];
            for_each_sum<Rows, kVectors>([&](int row, int v) INLINED {
                dots[row][v] = splat(kNarrowSums ? 0 : inputs[row].starts[span]);
            });
            const auto add_columns = [&](size_t at) INLINED {
                const size_t column = span * kSpanColumns + at;
                if (at % kTurnColumns == 0) tile.prefetch<Panels>();
                for_each_sum<Rows, kVectors * kNarrowSums>([&](int row, int v) INLINED {
                    runs[row][v] = splat(inputs[row].starts[column / kRunColumns]);
                });
                add_quads<kColumns / 4>(
                    kNarrowSums ? runs : dots,
                    [&](int quad, int v) INLINED {
                        return Codec::read(record(v) + kVectorBytes + code_bytes(at), quad, v % 2);
                    },
                    [&](int row) INLINED { return inputs[row].codes + column; });
                for_each_sum<Rows, kVectors * kNarrowSums>(
                    [&](int row, int v) INLINED { dots[row][v] += widen_sums(runs[row][v]); });
            };
            if constexpr (kNarrowSums) {
                UNROLL for (size_t at = 0; at < kSpanColumns; at += kColumns) add_columns(at);
            } else {
                size_t at = 0;
                do add_columns(at);
                while ((at += kColumns) < columns);
            }
            Floats* sums = tile.sums;
            for_each_sum<Rows, kVectors>([&](int row, int v) INLINED {
                add_scaled(sums[row * kVectors + v], dots[row][v], record(v), v % 2,
                           inputs[row].scales[span]);
            });
        }
    }

    static void pack(uint8_t* record, int channel, int columns, const uint8_t* source, Format as) {
        float values[kBlockColumns];
        widen(source, as, columns, values);
        for (int first = 0; first < columns; first += kSpanColumns, record += kSpanBytes) {
            Span span(values + first, smaller(kSpanColumns, columns - first));
            span.rotate();
            Codes codes;
            const float scale = Bits == 8 ? quantize_int8(span, codes) : quantize_int4(span, codes);
            store(record + bf16_place(channel), uint16_t(load<uint32_t>(&scale) >> 16));
            uint32_t quads[kSpanColumns / 4];
            codes.write_quads(quads, Bits == 8 ? kWeightOffset : 0);
            for (int step = 0; step < span.vectors * kLanes * Bits / 32; step++) {
                store(record + (1 + 2 * step) * kVectorBytes + 4 * channel,
                      Bits == 8 ? quads[step] : quads[2 * step] | quads[2 * step + 1] << 4);
            }
        }
    }

    static void unpack(const uint8_t* record, Coding, int channel, int columns, float* output) {
        const int side = channel / kLanes, lane = channel % kLanes;
        for (int first = 0; first < columns; first += kSpanColumns, record += kSpanBytes) {
            const int count = smaller(kSpanColumns, columns - first);
            Span span(output, 0);
            span.vectors = padded_span(count) / kLanes;
            const float scale = widen_bf16(load<Words>(record), side)[lane] / span.rotated_size();
            uint32_t quads[kSpanColumns / 4];
            for (int quad = 0; quad < span.vectors * kLanes / 4; quad++)
                quads[quad] = Codec::read(record + kVectorBytes, quad, side)[lane];
            for (int i = 0; i < span.vectors; i++) {
                const Words codes = (load<Words>(quads + i / 4 * kLanes) >> i % 4 * 8) - kWeightOffset;
                span.values[i] = to_floats(Ints(codes << 24) >> 24) * scale;
            }
            span.rotate();
            std::memcpy(output + first, span.values, count * sizeof(float));
        }
    }
};

struct Int8 : IntegerLayout<Int8, 8> {
    static INLINE Ints read(const uint8_t* steps, int quad, int side) {
        return load<Ints>(steps + (2 * quad + side) * kVectorBytes);
    }
};

// A step holds two quads, in its low and its high nibbles.
struct Int4 : IntegerLayout<Int4, 4> {
    struct Table {
        uint8_t entries[16] = {};
        constexpr Table() {
            for (int i = 0; i < 16; i++)
                entries[i] = kWeightOffset + (i < 8 ? 1 : -1) * kLevels[i % 8];
        }
    };

    static INLINE Ints read(const uint8_t* steps, int quad, int side) {
        static constexpr Table table;
        const Ints both = Int8::read(steps, quad / 2, side);
        return look_up(table.entries, (quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
    }

    static void expand(const uint8_t* record, Coding, int columns, uint8_t* target) {
        for (int at = 0; at < padded_span(columns); at += kTurnColumns) {
            if (at % kSpanColumns == 0) {
                store(target, load<Words>(record));
                target += kVectorBytes, record += kVectorBytes;
            }
            UNROLL for (int i = 0; i < kTurnColumns / 2; i++)
                store(target + i * kVectorBytes, read(record, i / 2, i % 2));
            target += Int8::code_bytes(kTurnColumns), record += code_bytes(kTurnColumns);
        }
    }
};

}  // namespace
