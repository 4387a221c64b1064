// The memory of the recurrent layers: one slot per request or snapshot.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/check.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace treadle {

// With a `key_dim` of 0 there is only the convolution.
struct StateShape {
    int key_heads, key_dim, value_heads, value_dim, conv_taps;

    int conv_columns() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
    size_t head_floats() const { return size_t(key_dim) * padded_state(value_dim); }
};

class StateCache {
public:
    StateCache(int slots, std::vector<StateShape> shapes)
        : slots_(slots), shapes_(std::move(shapes)) {
        check(slots >= 1 && slots <= 1 << 20, "the number of state slots is out of range");
        for (const StateShape& shape : shapes_) {
            for (int size : {shape.key_heads, shape.key_dim + 1, shape.value_heads, shape.value_dim}) {
                check(size >= 1 && size <= 1025, "a layer's state shape is out of range");
            }
            check(shape.conv_taps >= 1 && shape.conv_taps <= kMaxTaps, "there are too many taps");
            check(shape.value_heads % shape.key_heads == 0, "value heads must share keys evenly");
            offsets_.push_back(slot_floats_);
            slot_floats_ += shape.value_heads * shape.head_floats() +
                            padded((shape.conv_taps - 1) * shape.conv_columns());
        }
        memory_ = map_memory(slots * slot_floats_ * sizeof(float));
    }

    static constexpr int kMaxTaps = 16;

    int slots() const { return slots_; }

    const StateShape& shape(int layer) const {
        check(layer >= 0 && size_t(layer) < shapes_.size(), "the cache has no such layer");
        return shapes_[layer];
    }

    float* head(int slot, int layer, int head) const {
        return start(slot) + offsets_[layer] + head * shapes_[layer].head_floats();
    }

    // The last `conv_taps - 1` inputs, oldest first.
    float* tail(int slot, int layer) const { return head(slot, layer, shapes_[layer].value_heads); }

    void clear(int slot) { std::memset(start(slot), 0, slot_floats_ * sizeof(float)); }

    void copy(int source, int target) {
        for (int slot : {source, target}) check(slot >= 0 && slot < slots_, "no such state slot");
        std::memmove(start(target), start(source), slot_floats_ * sizeof(float));
    }

    size_t item_bytes() const { return slot_floats_ * sizeof(float); }

    // Between these slots and `data`, which has `item_bytes` for each.
    void copy_items(ThreadPool&, const std::vector<int>& slots, uint8_t* data, bool into_cache) const {
        for (int slot : slots) {
            check(slot >= 0 && slot < slots_, "no such state slot");
            into_cache ? std::memcpy(start(slot), data, item_bytes()) : std::memcpy(data, start(slot), item_bytes());
            data += item_bytes();
        }
    }

private:
    float* start(int slot) const {
        return reinterpret_cast<float*>(memory_.get()) + slot * slot_floats_;
    }

    int slots_;
    std::vector<StateShape> shapes_;
    std::vector<size_t> offsets_;
    size_t slot_floats_ = 0;
    Memory memory_;
};

}  // namespace treadle
