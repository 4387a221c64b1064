// Panels of weights times every row of activations, a block of columns at a time.
//
// A row or two are bound by memory, and read several panels side by side as they are stored. A few
// tiles of rows read one panel so. More are bound by arithmetic: a record is expanded once and stays
// in the first-level cache while all tiles pass over it, and they prefetch the next between them.
#pragma once

#include <type_traits>

#include "kernels/low_rank.h"

namespace {

constexpr int kSlabRows = 288;  // whose sums are kept at once
constexpr int kMostUnexpandedTiles = 3;
// With the CPU's own prefetching alone, formats that take work to read ran a third slower.
constexpr int kPrefetchDistance = 2048;
// The largest expanded record: 8-bit codes with four float factors for each 32.
constexpr int kExpandedBytes = kBlockColumns * kPanelWidth * 3 / 2;

// Each pass of each row has a pair of sums, `stride` after that of the pass before.
inline void write_sums(const Product& product, int panel, int first_row, int rows,
                       const Floats* sums, int stride) {
    const float* bias = product.bias ? product.bias + panel * kPanelWidth : nullptr;
    const Activation activation = product.activation;
    const bool gated = product.gated;
    const int passes = product.weights.passes;
    const size_t output_stride = product.output_stride;
    float* output =
        product.output + first_row * output_stride + panel * (gated ? kLanes : kPanelWidth);
    for (int row = 0; row < rows; row++, output += output_stride, sums += passes * stride) {
        Floats left = sums[0], right = sums[1];
        if (passes == 2) left += sums[stride], right += sums[stride + 1];
        if (bias) left += load(bias), right += load(bias + kLanes);
        if (product.low_rank) add_low_rank(product.low_rank[first_row + row], panel, left, right);
        if (gated) {
            store(output, activate_gated(left, right, activation));
        } else {
            store(output, activate(left, activation));
            store(output + kLanes, activate(right, activation));
        }
    }
}

template <class Layout, int Rows, int kPanels>
void multiply_few(const Product& product, Range panels) {
    const Panels& weights = product.weights;
    const size_t record_bytes = Layout::bytes(weights.coding, kBlockColumns);
    for (int first = panels.first; first < panels.end; first += kPanels) {
        Floats sums[Rows * 2 * kPanels] = {};
        Tile tile = {{}, weights.coding, 0, product.inputs, sums};
        // Past the end, the last panel is read again from the cache.
        for (int i = 0; i < kPanels; i++)
            tile.records[i] = weights.data + smaller(first + i, panels.end - 1) * weights.panel_bytes;
        for (int left = weights.columns;; left -= kBlockColumns) {
            tile.columns = smaller(kBlockColumns, left);
            tile.prefetch_at = uintptr_t(tile.records[0]) + kPrefetchDistance;
            tile.prefetch_bytes = record_bytes * kTurnColumns / kBlockColumns;
            Layout::template add<Rows, kPanels>(tile);
            if (left <= kBlockColumns) break;
            for (int i = 0; i < kPanels; i++) tile.records[i] += record_bytes;
            tile.inputs += product.block_stride;
        }
        for (int i = 0; i < smaller(kPanels, panels.end - first); i++)
            write_sums(product, first + i, 0, product.rows, sums + 2 * i, 2 * kPanels);
    }
}

// Passes rows over one record in tiles of even height, since a short one waits on its own sums.
template <class Layout>
struct VectorTiles {
    static INLINE int count(int rows) { return ceil_div(rows, Layout::kTileRows); }

    static INLINE void add(Tile& tile, int rows) {
        for (int tiles = count(rows); tiles > 0; tiles--) {
            const int height = rows >= tiles * Layout::kTileRows - tiles + 1 ? Layout::kTileRows
                                                                             : ceil_div(rows, tiles);
            with_constant<Layout::kTileRows>(
                height, [&](auto each) { Layout::template add<each.value, 1>(tile); });
            tile.inputs += height * sizeof(typename Layout::Input), tile.sums += 2 * height;
            rows -= height;
        }
    }
};

// A few panels take turns at each block, whose activations then come from the second-level cache.
template <class Layout, class Tiles>
void multiply_slab(const Product& product, Range panels, int first_row, int rows) {
    constexpr bool kExpands = !std::is_same_v<Layout, typename Layout::Expanded> &&
                              !std::is_same_v<Tiles, VectorTiles<Layout>>;
    const Panels& weights = product.weights;
    const size_t record_bytes = Layout::bytes(weights.coding, kBlockColumns);
    const int blocks = ceil_div(weights.columns, kBlockColumns), count = panels.end - panels.first;
    const int passes = rows * weights.passes;
    const int turns = Tiles::count(passes) * kBlockColumns / kTurnColumns;
    const uint8_t* inputs =
        product.inputs + first_row * weights.passes * sizeof(typename Layout::Input);
    const auto record = [&](int i, int block) {
        return uintptr_t(weights.data) + (panels.first + i) * weights.panel_bytes + block * record_bytes;
    };
    alignas(kLineBytes) uint8_t expanded[kExpands ? kExpandedBytes : 1];
    Floats sums[kMaxStreams][2 * kSlabRows];
    for (int block = 0; block < blocks; block++, inputs += product.block_stride) {
        const int columns = smaller(kBlockColumns, weights.columns - block * kBlockColumns);
        const bool is_last = block + 1 == blocks;
        for (int i = 0; i < count; i++) {
            if (block == 0) std::memset(sums[i], 0, 2 * passes * sizeof(Floats));
            Tile tile = {{reinterpret_cast<const uint8_t*>(record(i, block))}, weights.coding,
                         columns, inputs, sums[i]};
            tile.prefetch_at = i + 1 < count ? record(i + 1, block)
                               : is_last     ? record(count, 0)
                                             : record(0, block + 1);
            tile.prefetch_bytes = ceil_div(record_bytes, turns);
            if constexpr (kExpands) {
                Layout::expand(tile.records[0], weights.coding, columns, expanded);
                tile.records[0] = expanded;
            }
            Tiles::add(tile, passes);
            if (is_last) write_sums(product, panels.first + i, first_row, rows, sums[i], 2);
        }
    }
}

template <class Layout, class Tiles = VectorTiles<typename Layout::Expanded>>
void multiply_many(const Product& product, Range panels) {
    const int slabs = ceil_div(product.rows, kSlabRows / product.weights.passes);
    const int slab_rows = ceil_div(product.rows, slabs);
    for (int first = panels.first; first < panels.end; first += kMaxStreams) {
        for (int row = 0; row < product.rows; row += slab_rows) {
            multiply_slab<Layout, Tiles>(product, {first, smaller(first + kMaxStreams, panels.end)},
                                         row, smaller(slab_rows, product.rows - row));
        }
    }
}

template <class Layout, int Streams>
void multiply_as(const Product& product, Range panels) {
    const int rows = product.rows * product.weights.passes;
    if (rows <= kStreamingRows) {
        with_constant<kStreamingRows>(
            rows, [&](auto each) { multiply_few<Layout, each.value, Streams>(product, panels); });
    } else if (rows <= kMostUnexpandedTiles * Layout::kTileRows) {
        for (int panel = panels.first; panel < panels.end; panel++)
            multiply_slab<Layout, VectorTiles<Layout>>(product, {panel, panel + 1}, 0, product.rows);
    } else {
        multiply_many<Layout>(product, panels);
    }
}

}  // namespace
