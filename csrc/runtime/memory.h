// Large allocations: zeroed, on huge pages where the system allows, and resident only once touched.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>

namespace treadle {

using Memory = std::shared_ptr<uint8_t>;

#ifdef __SANITIZE_ADDRESS__
// The sanitizer sees the ends of heap blocks only.
constexpr size_t kSlabBytes = 0;

inline Memory map_memory(size_t bytes, bool = true) {
    constexpr std::align_val_t kAlignment{64};
    return Memory(new (kAlignment) uint8_t[bytes](),
                  [=](uint8_t* p) { operator delete[](p, kAlignment); });
}
#else
constexpr size_t kSlabBytes = 512 << 20;

inline Memory map_memory(size_t bytes, bool huge_pages = true) {
    constexpr size_t kHugePage = 2 << 20;
    const size_t mapped = bytes + kHugePage;
    void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (huge_pages) madvise(start, mapped, MADV_HUGEPAGE);
#endif
    uint8_t* aligned = static_cast<uint8_t*>(start) + -uintptr_t(start) % kHugePage;
    return Memory(aligned, [=](uint8_t*) { munmap(start, mapped); });
}
#endif

// Packs allocations end to end, so that small ones share huge pages.
class Arena {
public:
    static size_t rounded(size_t bytes) { return (bytes + 63) / 64 * 64; }

    Memory allocate(size_t bytes) {
        bytes = rounded(bytes);
        if (used_ + bytes > capacity_) {
            capacity_ = std::max(bytes, kSlabBytes);
            slab_ = map_memory(capacity_);
            used_ = 0;
        }
        used_ += bytes, total_ += bytes;
        return Memory(slab_, slab_.get() + used_ - bytes);
    }

    size_t total_bytes() const { return total_; }

private:
    Memory slab_;
    size_t capacity_ = 0, used_ = 0, total_ = 0;
};

}  // namespace treadle
