// One LoRA adapter's part of one matrix: it adds `up (down x)`.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace treadle {

class Adapter {
public:
    // `down` has `rank` rows. `up` has a row of `rank` values, or null, for each channel of the
    // panels. Where fused projections make it sparse, its zeros take no room.
    Adapter(const Kernels& kernels, int rank, int columns, const float* down,
            const std::vector<const float*>& up);

    // Fills one of `parts` shares of a row's hidden values.
    void project(const float* input, int part, int parts, float* hidden) const;
    LowRankRow row(const float* hidden) const { return {runs_.data(), up_.data(), hidden}; }

private:
    const Kernels& kernels_;
    int columns_, units_;
    std::vector<uint32_t> down_, up_;
    std::vector<RankRun> runs_;
};

}  // namespace treadle
