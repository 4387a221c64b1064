// From a format to its layout: multiplying, and moving rows in and out of panels.
#pragma once

#include <type_traits>

#include "kernels/grids.h"
#include "kernels/integers.h"
#include "kernels/matmul.h"

namespace {

template <class Body>
INLINE auto with_coding(Coding coding, Body body) {
    if (coding.grid) return body(GridLayout{});
    if (coding.levels) {
        if (coding.bits == 3) return body(CodedLayout<3, true, 8>{});
        if constexpr (kNarrowSums) {
            if (coding.levels->are_small) return body(CodedLayout<4, false, 5>{});
        }
        return body(CodedLayout<4, false, 8>{});
    }
    switch (coding.bits) {
        case 2: return body(CodedLayout<2, true>{});
        case 3: return body(CodedLayout<3, true>{});
        case 4: return body(CodedLayout<4, false>{});
        case 5: return body(CodedLayout<5, false>{});
        case 6: return body(CodedLayout<6, true>{});
        default: return coding.halves ? body(CodedLayout<8, true>{}) : body(CodedLayout<8, false>{});
    }
}

// The one place where a format becomes its layout.
template <class Body>
INLINE auto with_layout(const Panels& panels, Body body) {
    switch (panels.format) {
        case Format::f32: return body(F32{});
        case Format::f16: return body(F16{});
        case Format::bf16: return body(BF16{});
        case Format::bf16_dot: return body(BF16Dot{});
        case Format::int8: return body(Int8{});
        case Format::int4: return body(Int4{});
        case Format::coded: return with_coding(panels.coding, body);
    }
    __builtin_unreachable();
}

// Calls `body(layout, record, first column, columns)` for each block of a channel's panel.
template <class Body>
INLINE void for_each_record(const Panels& panels, int channel, Body body) {
    with_layout(panels, [&](auto layout) {
        uint8_t* record = panels.data + channel / kPanelWidth * panels.panel_bytes;
        for (int first = 0; first < panels.columns; first += kBlockColumns) {
            body(layout, record, first, smaller(kBlockColumns, panels.columns - first));
            record += layout.bytes(panels.coding, kBlockColumns);
        }
    });
}

PanelSizes panel_sizes(const Panels& panels) {
    return with_layout(panels, [&](auto layout) -> PanelSizes {
        const int whole = panels.columns / kBlockColumns, rest = panels.columns % kBlockColumns;
        return {whole * layout.bytes(panels.coding, kBlockColumns) +
                    (rest ? layout.bytes(panels.coding, rest) : 0),
                sizeof(typename decltype(layout)::Input) * panels.passes};
    });
}

void prepare_row(const Panels& panels, const float* values, uint8_t* input, size_t block_stride) {
    with_layout(panels, [&](auto layout) {
        for (int first = 0; first < panels.columns; first += kBlockColumns, input += block_stride) {
            layout.prepare(panels, values + first, smaller(kBlockColumns, panels.columns - first),
                           reinterpret_cast<typename decltype(layout)::Input*>(input));
        }
    });
}

template <int Streams>
void multiply(const Product& product, Range panels) {
    with_layout(product.weights,
                [&](auto layout) { multiply_as<decltype(layout), Streams>(product, panels); });
}

void pack_row(const Panels& panels, int channel, const void* source, Format format) {
    for_each_record(panels, channel, [&](auto layout, uint8_t* record, size_t first, int columns) {
        if constexpr (!std::is_same_v<typename decltype(layout)::Input, CodedInput>) {
            const size_t offset = first * (format == Format::f32 ? 4 : 2);
            layout.pack(record, channel % kPanelWidth, columns,
                        static_cast<const uint8_t*>(source) + offset, format);
        }
    });
}

void pack_coded(const Panels& panels, int channel, int group, const CodedGroup& source) {
    with_coding(panels.coding, [&](auto layout) {
        uint8_t* record = panels.data + channel / kPanelWidth * panels.panel_bytes +
                          group / kCodedGroups * layout.bytes(panels.coding, kBlockColumns);
        layout.pack_group(record, panels.coding, channel % kPanelWidth, group % kCodedGroups, source);
    });
}

void unpack_row(const Panels& panels, int channel, float* output) {
    for_each_record(panels, channel, [&](auto layout, uint8_t* record, int first, int columns) {
        layout.unpack(record, panels.coding, channel % kPanelWidth, columns, output + first);
    });
}

}  // namespace
