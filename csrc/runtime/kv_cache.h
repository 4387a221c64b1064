// The memory of the keys and values. The scheduler decides what each page holds.
#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "runtime/check.h"
#include "runtime/memory.h"

namespace treadle {

struct KvShape {
    int heads, head_dim;
};

// Laid out as [slab][layer][head][keys, values][page in slab]. Neighbouring pages of one head are
// then contiguous, while memory becomes resident one slab at a time as low pages are used.
class KvCache {
public:
    struct Layer {
        int heads, head_dim;
        size_t offset;

        size_t page_size() const { return size_t(padded(head_dim)) * kPageSize; }
    };

    KvCache(int pages, const std::vector<KvShape>& shapes) : pages_(pages) {
        check(pages >= 1 && pages <= 1 << 27, "the number of pages is out of range");
        for (const auto& [heads, head_dim] : shapes) {
            check(heads >= 1 && heads <= 1024 && head_dim >= 1 && head_dim <= 4096,
                  "a layer's KV shape is out of range");
            layers_.push_back({heads, head_dim, slab_size_});
            slab_size_ += layers_.back().page_size() * heads * 2 * kSlabPages;
        }
        memory_ = map_memory(ceil_div(pages, kSlabPages) * slab_size_ * sizeof(uint16_t));
    }

    int pages() const { return pages_; }

    const Layer& layer(int index) const {
        check(index >= 0 && size_t(index) < layers_.size(), "the cache has no such layer");
        return layers_[index];
    }

    uint16_t* keys(const Layer& layer, int head, int page) const {
        uint16_t* slab =
            reinterpret_cast<uint16_t*>(memory_.get()) + page / kSlabPages * slab_size_;
        return slab + layer.offset +
               (head * 2 * kSlabPages + page % kSlabPages) * layer.page_size();
    }

    uint16_t* values(const Layer& layer, int head, int page) const {
        return keys(layer, head, page) + kSlabPages * layer.page_size();
    }

private:
    static constexpr int kSlabPages = 16;

    int pages_;
    std::vector<Layer> layers_;
    size_t slab_size_ = 0;
    Memory memory_;
};

}  // namespace treadle
