#include "runtime/cpu.h"

#include <sched.h>

#include <stdexcept>

#include "runtime/check.h"

namespace treadle {

const Kernels& find_kernels(const std::string& name) {
    for (const Kernels* kernels : instruction_sets().usable) {
        if (name == kernels->name) return *kernels;
    }
    throw std::invalid_argument("this CPU cannot run the kernels " + name);
}

static void keep_to([[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int cpu : cpus) CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);  // a refusal costs only speed
#endif
}

Cpu::Cpu(const std::string& kernels_name, int threads, const Nodes& nodes)
    : kernels(find_kernels(kernels_name)), pool(threads), node_count(nodes.size()) {
    if (node_count < 2) return;
    std::vector<const std::vector<int>*> node_of_each_cpu;
    for (const auto& node : nodes) node_of_each_cpu.insert(node_of_each_cpu.end(), node.size(), &node);
    check(!node_of_each_cpu.empty(), "the NUMA nodes have no CPUs");
    pool.on_each_thread([&](size_t thread) {
        if (thread > 0) keep_to(*node_of_each_cpu[thread * node_of_each_cpu.size() / threads]);
    });
}

Memory Cpu::allocate_weights(Arena& arena, size_t bytes) const {
    // A huge page lies on one node, so it suits only stretches that span several.
    return arena.allocate(bytes, node_count < 2 || bytes >= 2 * kHugePage * node_count);
}

void Cpu::place(uint8_t* memory, size_t bytes) {
    if (node_count < 2) return;
    constexpr size_t kSmallPage = 4096;
    const size_t threads = pool.size();
    pool.on_each_thread([&](size_t thread) {
        for (size_t at = bytes * thread / threads; at < bytes * (thread + 1) / threads; at += kSmallPage)
            memory[at] = 0;
    });
}

}  // namespace treadle
