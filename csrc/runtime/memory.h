// Large allocations: zeroed, on huge pages where the system allows, and resident only once touched.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <optional>

namespace treadle {

using Memory = std::shared_ptr<uint8_t>;

constexpr size_t kHugePage = 2 << 20;

#ifdef __SANITIZE_ADDRESS__
// The sanitizer sees the ends of heap blocks only.
constexpr size_t kSlabBytes = 0;

inline Memory map_memory(size_t bytes, std::optional<bool> = true) {
    constexpr std::align_val_t kAlignment{64};
    return Memory(new (kAlignment) uint8_t[bytes](),
                  [=](uint8_t* p) { operator delete[](p, kAlignment); });
}
#else
constexpr size_t kSlabBytes = 512 << 20;

// Without `huge_pages`, the system chooses.
inline Memory map_memory(size_t bytes, std::optional<bool> huge_pages = true) {
    const size_t mapped = bytes + kHugePage;
    void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (huge_pages) madvise(start, mapped, *huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    uint8_t* aligned = static_cast<uint8_t*>(start) + -uintptr_t(start) % kHugePage;
    return Memory(aligned, [=](uint8_t*) { munmap(start, mapped); });
}
#endif

// Packs allocations end to end, so that small ones share huge pages.
class Arena {
public:
    static size_t rounded(size_t bytes) { return (bytes + 63) / 64 * 64; }

    Memory allocate(size_t bytes, bool huge_pages = true) {
        bytes = rounded(bytes);
        Slab& slab = slabs_[huge_pages];
        if (slab.used + bytes > slab.capacity) {
            const size_t capacity = std::max(bytes, kSlabBytes);
            slab = {map_memory(capacity, huge_pages), capacity, 0};
        }
        slab.used += bytes, total_ += bytes;
        return Memory(slab.memory, slab.memory.get() + slab.used - bytes);
    }

    size_t total_bytes() const { return total_; }

private:
    struct Slab {
        Memory memory;
        size_t capacity = 0, used = 0;
    };

    Slab slabs_[2];
    size_t total_ = 0;
};

}  // namespace treadle
