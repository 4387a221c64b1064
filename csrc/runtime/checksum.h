// Finds accidental damage in gigabytes, as fast as memory can be read.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/thread_pool.h"

namespace treadle {

// Each step can be undone, so a change within one word always changes the result.
inline uint64_t mix(uint64_t sum, uint64_t word) {
    sum = (sum ^ word) * 0x9e3779b97f4a7c15;
    return sum << 29 | sum >> 35;
}

inline uint64_t checksum(ThreadPool& pool, const uint8_t* data, size_t bytes) {
    constexpr size_t kBlock = 2 << 20, kLanes = 8;
    std::vector<uint64_t> sums((bytes + kBlock - 1) / kBlock);
    pool.for_each(sums.size(), [&](size_t block, int) {
        size_t at = block * kBlock;
        const size_t end = std::min(bytes, at + kBlock);
        uint64_t lanes[kLanes] = {}, sum = 0;
        for (; at + sizeof lanes <= end; at += sizeof lanes) {
            for (size_t lane = 0; lane < kLanes; lane++) {
                uint64_t word;
                std::memcpy(&word, data + at + lane * sizeof word, sizeof word);
                lanes[lane] = mix(lanes[lane], word);
            }
        }
        for (; at < end; at++) sum = mix(sum, data[at]);
        for (uint64_t lane : lanes) sum = mix(sum, lane);
        sums[block] = sum;
    });
    uint64_t total = bytes;
    for (uint64_t sum : sums) total = mix(total, sum);
    return total;
}

}  // namespace treadle
