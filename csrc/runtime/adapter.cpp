#include "runtime/adapter.h"

#include <algorithm>
#include <cstring>

namespace treadle {

static uint32_t to_bf16(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

Adapter::Adapter(const Kernels& kernels, int rank, int columns, const float* down,
                 const std::vector<const float*>& up)
    : kernels_(kernels), columns_(columns), units_(ceil_div(rank, kRankUnit)) {
    const size_t lanes = kernels.lanes, vectors = ceil_div(columns, lanes), pairs = kRankUnit / 2;
    down_.resize(units_ * vectors * pairs * lanes);
    for (size_t r = 0; r < size_t(rank); r++) {
        for (size_t k = 0; k < size_t(columns); k++) {
            const size_t step = (r / kRankUnit * vectors + k / lanes) * pairs + r / 2 % pairs;
            down_[step * lanes + k % lanes] |= to_bf16(down[r * columns + k]) << r % 2 * 16;
        }
    }
    for (size_t channel = 0; channel < up.size(); channel += lanes) {
        const auto each_value = [&](auto body) {
            for (size_t lane = 0; lane < lanes; lane++) {
                const float* row = up[channel + lane];
                for (int r = 0; row && r < rank; r++) {
                    if (row[r] != 0) body(lane, r, row[r]);
                }
            }
        };
        int first = rank, end = 0;
        each_value([&](size_t, int r, float) { first = std::min(first, r & ~1), end = std::max(end, r + 1); });
        const size_t at = up_.size(), steps = ceil_div(std::max(end - first, 0), 2);
        runs_.push_back({uint32_t(at / lanes), uint16_t(first), uint16_t(steps)});
        up_.resize(at + steps * lanes);
        each_value([&](size_t lane, int r, float value) {
            up_[at + (r - first) / 2 * lanes + lane] |= to_bf16(value) << r % 2 * 16;
        });
    }
    up_.shrink_to_fit();
}

void Adapter::project(const float* input, int part, int parts, float* hidden) const {
    for (int unit = units_ * part / parts; unit < units_ * (part + 1) / parts; unit++) {
        kernels_.project(&down_[down_.size() / units_ * unit], input, columns_, hidden + unit * kRankUnit);
    }
}

}  // namespace treadle
