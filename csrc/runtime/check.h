#pragma once

#include <stdexcept>

namespace treadle {

// Kernels trust their arguments, so all that comes from outside passes through here first.
inline void check(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

}  // namespace treadle
