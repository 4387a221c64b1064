// The memory of the keys and values. The scheduler decides what each page holds.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/check.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace treadle {

struct KvShape {
    int heads, head_dim;
};

// Laid out as [slab][layer][head][page in slab]. Neighbouring pages of one head are
// then contiguous, while memory becomes resident one slab at a time as low pages are used.
class KvCache {
public:
    struct Layer {
        int heads, head_dim;
        size_t page_bytes, offset;
    };

    KvCache(int pages, const std::vector<KvShape>& shapes, KvFormat format)
        : format(format), pages_(pages) {
        check(pages >= 1 && pages <= 1 << 27, "the number of pages is out of range");
        for (const auto& [heads, head_dim] : shapes) {
            check(heads >= 1 && heads <= 1024 && head_dim >= 1 && head_dim <= kMaxHeadDim,
                  "a layer's KV shape is out of range");
            const size_t page_bytes = kv_page_bytes(format, head_dim);
            layers_.push_back({heads, head_dim, page_bytes, slab_bytes_});
            slab_bytes_ += page_bytes * heads * kSlabPages;
        }
        memory_ = map_memory(ceil_div(pages, kSlabPages) * slab_bytes_);
    }

    int pages() const { return pages_; }

    const Layer& layer(int index) const {
        check(index >= 0 && size_t(index) < layers_.size(), "the cache has no such layer");
        return layers_[index];
    }

    uint8_t* page(const Layer& layer, int head, int index) const {
        return memory_.get() + index / kSlabPages * slab_bytes_ + layer.offset +
               (head * kSlabPages + index % kSlabPages) * layer.page_bytes;
    }

    // Of one page, in all layers and heads.
    size_t item_bytes() const { return slab_bytes_ / kSlabPages; }

    // Between these pages and `data`, which has `item_bytes` for each. A negative page is left out.
    void copy_items(ThreadPool& pool, const std::vector<int>& pages, uint8_t* data, bool into_cache) const {
        for (int index : pages) check(index < pages_, "a page is outside the cache");
        pool.for_each(layers_.size(), [&](int number, int) {
            const Layer& layer = layers_[number];
            uint8_t* at = data + layer.offset / kSlabPages * pages.size();
            for (int head = 0; head < layer.heads; head++) {
                for (int index : pages) {
                    if (index >= 0 && into_cache) std::memcpy(page(layer, head, index), at, layer.page_bytes);
                    else if (index >= 0) std::memcpy(at, page(layer, head, index), layer.page_bytes);
                    at += layer.page_bytes;
                }
            }
        });
    }

    const KvFormat format;

private:
    static constexpr int kSlabPages = 16;

    int pages_;
    std::vector<Layer> layers_;
    size_t slab_bytes_ = 0;
    Memory memory_;
};

}  // namespace treadle
