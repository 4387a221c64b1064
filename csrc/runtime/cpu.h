// The kernels that suit this CPU, and the threads that run them.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/thread_pool.h"

namespace treadle {

// Those that this build holds and this CPU can run, fastest first.
std::vector<const Kernels*> usable_kernels();

const Kernels& find_kernels(const std::string& name);

struct Cpu {
    Cpu(const std::string& kernels_name, int threads);

    const Kernels& kernels;
    ThreadPool pool;
};

}  // namespace treadle
