#include "runtime/cpu.h"

#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace treadle {

namespace tables {
extern const Kernels portable, avx2, avx512, neon;
}

std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(TREADLE_SIMDE)
    usable.push_back(&tables::avx512);
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
        usable.push_back(&tables::avx512);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        usable.push_back(&tables::avx2);
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&tables::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
    usable.push_back(&tables::neon);
#endif
    usable.push_back(&tables::portable);
    return usable;
}

const Kernels& find_kernels(const std::string& name) {
    for (const Kernels* kernels : usable_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw std::invalid_argument("this CPU cannot run the kernels " + name);
}

Cpu::Cpu(const std::string& kernels_name, int threads)
    : kernels(find_kernels(kernels_name)), pool(threads) {}

}  // namespace treadle
