// How each format lays out a panel, and moving rows in and out of one.
//
// A float panel is one step per column. An integer panel is one record per group of columns:
// steps of two vectors with four bytes per channel, and then the channels' scales.
#pragma once

#include <type_traits>

#include "kernels/coded.h"
#include "kernels/quantize.h"

namespace {

struct FloatLayout {};
struct IntegerLayout {};
struct Coded {};  // see coded.h

struct F32 : FloatLayout {
    using Element = uint32_t;
    static constexpr int kStepBytes = 2 * kVectorBytes;
    static INLINE Floats read(const uint8_t* step, int side) {
        return load(step + side * kVectorBytes);
    }
    static INLINE int place(int channel) { return 4 * channel; }
};

struct F16 : FloatLayout {
    using Element = uint16_t;
    static constexpr int kStepBytes = kVectorBytes;
    static INLINE Floats read(const uint8_t* step, int side) {
        return load_f16(step + side * kVectorBytes / 2);
    }
    static INLINE int place(int channel) { return 2 * channel; }
};

// The two sides share each 32-bit lane, so that a shift or a mask widens them.
struct BF16 : FloatLayout {
    using Element = uint16_t;
    static constexpr int kStepBytes = kVectorBytes;
    static INLINE Floats read(const uint8_t* step, int side) {
        const Words both = load<Words>(step);
        return Floats(side ? both & 0xffff0000 : both << 16);
    }
    static INLINE int place(int channel) { return channel % kLanes * 4 + channel / kLanes * 2; }
};

struct Int8 : IntegerLayout {
    static constexpr auto quantize = quantize_int8;
    static constexpr int kScratchBytes = 0;
    static constexpr int kSteps = kQuads;
    static constexpr int kScalesAt = kSteps * 2 * kVectorBytes;
    static constexpr int kRecordBytes = kScalesAt + BF16::kStepBytes;
    static INLINE Ints read(const uint8_t* record, int quad, int side) {
        return load<Ints>(record + (2 * quad + side) * kVectorBytes);
    }
};

// A step holds two quads, in its low and its high nibbles.
struct Int4 : IntegerLayout {
    static constexpr auto quantize = quantize_int4;
    static constexpr int kScratchBytes = Int8::kRecordBytes;  // to expand a record into
    static constexpr int kSteps = kQuads / 2;
    static constexpr int kScalesAt = kSteps * 2 * kVectorBytes;
    static constexpr int kRecordBytes = kScalesAt + BF16::kStepBytes;
    struct Table {
        uint8_t entries[16] = {};
        constexpr Table() {
            for (int i = 0; i < 16; i++)
                entries[i] = kWeightOffset + (i < 8 ? 1 : -1) * kLevels[i % 8];
        }
    };
    static INLINE Ints read(const uint8_t* record, int quad, int side) {
        static constexpr Table table;
        const Ints both = Int8::read(record, quad / 2, side);
        return look_up(table.entries, (quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
    }
};

template <class Layout>
constexpr bool is_float = std::is_base_of_v<FloatLayout, Layout>;
template <class Layout>
constexpr bool is_integer = std::is_base_of_v<IntegerLayout, Layout>;

// The one place where a format becomes its layout.
template <class Body>
INLINE auto with_layout(Format format, Body body) {
    switch (format) {
        case Format::f32: return body(F32{});
        case Format::f16: return body(F16{});
        case Format::bf16: return body(BF16{});
        case Format::int8: return body(Int8{});
        case Format::int4: return body(Int4{});
        case Format::coded: return body(Coded{});
    }
    __builtin_unreachable();
}

PanelSizes panel_sizes(const Panels& panels) {
    return with_layout(panels.format, [&](auto layout) -> PanelSizes {
        using Layout = decltype(layout);
        if constexpr (is_float<Layout>) {
            return {size_t(panels.columns) * Layout::kStepBytes, 0, 0};
        } else if constexpr (is_integer<Layout>) {
            const size_t groups = ceil_div(panels.columns, kGroupSize);
            return {groups * Layout::kRecordBytes, groups * Layout::kScratchBytes, int(groups)};
        } else {
            const int groups = panels.columns / kCodedSize;
            return {size_t(groups) * coded_record_bytes(panels.coding), 0, groups};
        }
    });
}

void quantize_row(const Panels& panels, const float* input, QuantizedGroup* target) {
    if (panels.format == Format::coded)
        quantize_finely(input, panels.columns, panels.coding.halves, target);
    else quantize_activations(input, panels.columns, target);
}

INLINE const uint8_t* element(const void* source, Format format, int index) {
    return static_cast<const uint8_t*>(source) + size_t(index) * (format == Format::f32 ? 4 : 2);
}

void widen(const void* source, Format format, int count, float* output) {
    typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
    if (format == Format::f32) return void(std::memcpy(output, source, count * sizeof(float)));
    for_each_vector(count, [&](int offset, int lanes) {
        Narrow bits = {};
        std::memcpy(&bits, element(source, format, offset), 2 * lanes);
        const Floats as_bf16 = Floats(__builtin_convertvector(bits, Words) << 16);
        store_first(output + offset, lanes, format == Format::f16 ? load_f16(&bits) : as_bf16);
    });
}

template <class Layout>
void pack_floats(uint8_t* panel, int channel, int columns, const void* source) {
    using Element = typename Layout::Element;
    uint8_t* target = panel + Layout::place(channel);
    const uint8_t* bytes = static_cast<const uint8_t*>(source);
    UNROLL for (size_t k = 0; k < size_t(columns); k++) {
        store(target + k * Layout::kStepBytes, load<Element>(bytes + k * sizeof(Element)));
    }
}

template <class Layout>
void pack_integers(uint8_t* record, int channel, int columns, const void* source, Format format) {
    constexpr bool is_int8 = Layout::kSteps == kQuads;
    for (int first = 0; first < columns; first += kGroupSize, record += Layout::kRecordBytes) {
        float values[kGroupSize];
        const int count = smaller(kGroupSize, columns - first);
        widen(element(source, format, first), format, count, values);
        Group group = Group::read(values, count);
        group.rotate();
        Codes codes;
        const float scale = Layout::quantize(group, codes);
        uint32_t quads[kQuads];
        codes.write_quads(quads, is_int8 ? kWeightOffset : 0);
        UNROLL for (int step = 0; step < Layout::kSteps; step++) {
            const uint32_t word =
                is_int8 ? quads[step] : quads[2 * step] | quads[2 * step + 1] << 4;
            store(record + step * 2 * kVectorBytes + 4 * channel, word);
        }
        const uint16_t scale_bits = load<uint32_t>(&scale) >> 16;
        store(record + Layout::kScalesAt + BF16::place(channel), scale_bits);
    }
}

// Float panels take their own format only. Coded ones are filled by `pack_coded`.
void pack_row(const Panels& panels, int channel, const void* source, Format format) {
    uint8_t* panel = panels.data + channel / kPanelWidth * panels.panel_bytes;
    const int lane = channel % kPanelWidth, columns = panels.columns;
    with_layout(panels.format, [&](auto layout) {
        using Layout = decltype(layout);
        if constexpr (is_float<Layout>) pack_floats<Layout>(panel, lane, columns, source);
        if constexpr (is_integer<Layout>)
            pack_integers<Layout>(panel, lane, columns, source, format);
    });
}

template <class Layout>
void unpack_floats(const uint8_t* step, int channel, int columns, float* output) {
    for (int k = 0; k < columns; k++, step += Layout::kStepBytes) {
        output[k] = Layout::read(step, channel / kLanes)[channel % kLanes];
    }
}

template <class Layout>
void unpack_integers(const uint8_t* record, int channel, int columns, float* output) {
    const int side = channel / kLanes, lane = channel % kLanes;
    for (int first = 0; first < columns; first += kGroupSize, record += Layout::kRecordBytes) {
        const float scale = BF16::read(record + Layout::kScalesAt, side)[lane] / kGroupSize;
        Group group;
        for (int quad = 0; quad < kQuads; quad++) {
            const uint32_t word = Layout::read(record, quad, side)[lane];
            for (int byte = 0; byte < 4; byte++) {
                const int8_t code = (word >> 8 * byte) - kWeightOffset;
                group.octets[quad / 8 * 4 + byte][quad % 8] = code * scale;
            }
        }
        group.rotate();
        std::memcpy(output + first, &group, smaller(kGroupSize, columns - first) * sizeof(float));
    }
}

void unpack_row(const Panels& panels, int channel, float* output) {
    const uint8_t* panel = panels.data + channel / kPanelWidth * panels.panel_bytes;
    const int lane = channel % kPanelWidth, columns = panels.columns;
    with_layout(panels.format, [&](auto layout) {
        using Layout = decltype(layout);
        if constexpr (is_float<Layout>) unpack_floats<Layout>(panel, lane, columns, output);
        else if constexpr (is_integer<Layout>)
            unpack_integers<Layout>(panel, lane, columns, output);
        else unpack_coded(panel, panels.coding, lane, columns, output);
    });
}

}  // namespace
