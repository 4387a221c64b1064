// LoRA adapters in bf16, times fp32 activations. Each row is worked on alone.
#pragma once

#include "kernels/tile.h"

namespace {

void project(const uint32_t* steps, const float* row, int width, float* output) {
    Floats sums[kRankUnit] = {};
    for_each_vector(width, [&](int at, int lanes) INLINED {
        const Floats x = load_first(row + at, lanes);
        UNROLL for (int rank = 0; rank < kRankUnit; rank += 2, steps += kLanes) {
            __builtin_prefetch(steps + 512);
            UNROLL for (int i = 0; i < 2; i++)
                sums[rank + i] = multiply_add(widen_bf16(load<Words>(steps), i), x, sums[rank + i]);
        }
    });
    UNROLL for (int rank = 0; rank < kRankUnit; rank++) output[rank] = sum_lanes(sums[rank]);
}

INLINE Floats low_rank_sum(const LowRankRow& row, RankRun run) {
    const uint32_t* steps = row.steps + size_t(run.first_step) * kLanes;
    const float* hidden = row.hidden + run.first_rank;
    Floats sums[2] = {};
    for (int step = 0; step < run.steps; step++, steps += kLanes, hidden += 2) {
        __builtin_prefetch(steps + 2 * run.steps * kLanes, 0, 2);  // the next panel's
        UNROLL for (int i = 0; i < 2; i++)
            sums[i] = multiply_add(widen_bf16(load<Words>(steps), i), splat(hidden[i]), sums[i]);
    }
    return sums[0] + sums[1];
}

INLINE void add_low_rank(const LowRankRow& row, int panel, Floats& left, Floats& right) {
    if (!row.runs) return;
    left += low_rank_sum(row, row.runs[2 * panel]);
    right += low_rank_sum(row, row.runs[2 * panel + 1]);
}

}  // namespace
