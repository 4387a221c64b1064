// The kernels that suit this CPU, and the threads that run them.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace treadle {

struct InstructionSets {
    std::vector<const Kernels*> usable;  // that this build holds and this CPU can run, fastest first
    std::string warning;                 // why one that the CPU has is not among them
};

const InstructionSets& instruction_sets();

const Kernels& find_kernels(const std::string& name);

struct Cpu {
    using Nodes = std::vector<std::vector<int>>;  // the CPUs of each NUMA node

    // With several nodes, consecutive threads keep to one. The caller stays free.
    Cpu(const std::string& kernels_name, int threads, const Nodes& nodes = {});

    // For weights, of which each thread reads its own stretch.
    Memory allocate_weights(Arena& arena, size_t bytes) const;
    // Each thread is the first to write its stretch of those, which puts it on the thread's node.
    void place(uint8_t* memory, size_t bytes);

    const Kernels& kernels;
    ThreadPool pool;
    const size_t node_count;
};

}  // namespace treadle
