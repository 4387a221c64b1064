// Which kernels this CPU can run.
#include <cstring>

#include "runtime/cpu.h"
#include "runtime/memory.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace treadle {

namespace tables {
extern const Kernels portable, avx2, avxvnni, avx512bw, avx512, avx512bf16, amx, neon, i8mm;
}

namespace {

#if defined(__x86_64__) || defined(TREADLE_SIMDE)

// A virtual machine may advertise tiles that do not work. Small whole numbers are exact in bf16.
bool tiles_agree_with_vectors(Format format) {
    constexpr int kRows = 33, kColumns = kBlockColumns, kChannels = 2 * kMaxLanes;
    const Kernels& vectors = tables::avx512;
    Panels panels = {nullptr, 0, kColumns, format, {}, 1};
    const PanelSizes sizes = vectors.panel_sizes(panels);
    const Memory weights = map_memory(sizes.bytes),
                 inputs = map_memory((kRows + kOverreadRows) * sizes.input_bytes);
    panels.data = weights.get();
    float values[kColumns], outputs[2][kRows * kChannels];
    for (int i = 0; i < kRows + kChannels; i++) {
        for (int k = 0; k < kColumns; k++) values[k] = (i * 7 + k * k + i * k) % 23 - 11;
        if (i < kRows) vectors.prepare_row(panels, values, inputs.get() + i * sizes.input_bytes, 0);
        else vectors.pack_row(panels, i - kRows, values, Format::f32);
    }
    for (int i = 0; i < 2; i++) {
        (i ? tables::amx : vectors)
            .multiply({panels, nullptr, Activation::none, false, kRows, inputs.get(), 0, outputs[i], kChannels},
                      {0, 1});
    }
    return std::memcmp(outputs[0], outputs[1], sizeof outputs[0]) == 0;
}

bool may_use_tiles() {
#if defined(TREADLE_SIMDE)
    return true;
#elif defined(__linux__)
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

void add_amx(InstructionSets& sets) {
    if (!may_use_tiles()) sets.warning = "the operating system refuses the use of AMX";
    else if (!tiles_agree_with_vectors(Format::int8) || !tiles_agree_with_vectors(Format::bf16_dot))
        sets.warning = "AMX got a test product wrong";
    else sets.usable.push_back(&tables::amx);
}

#endif

InstructionSets detect() {
    InstructionSets sets;
    const auto add_if = [&](bool is_usable, const Kernels& kernels) {
        if (is_usable) sets.usable.push_back(&kernels);
    };
#if defined(TREADLE_SIMDE)
    add_amx(sets);
    for (auto* kernels : {&tables::avx512bf16, &tables::avx512, &tables::avxvnni}) add_if(true, *kernels);
#elif defined(__x86_64__)
    // These also check that the operating system saves the registers.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25, kAvxVnni = 1 << 4, kBF16 = 1 << 5;
    unsigned edx = 0, extended_eax = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx);
    __get_cpuid_count(7, 1, &extended_eax, &unused, &unused, &unused);
    if (vnni && (edx & kAmx) == kAmx) add_amx(sets);
    add_if(vnni && extended_eax & kBF16, tables::avx512bf16);
    add_if(vnni, tables::avx512);
    add_if(avx2 && extended_eax & kAvxVnni, tables::avxvnni);
    add_if(avx512, tables::avx512bw);
    add_if(avx2, tables::avx2);
#elif defined(__aarch64__) && defined(__linux__)
    const bool dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    add_if(dot_product && getauxval(AT_HWCAP2) & HWCAP2_I8MM, tables::i8mm);
    add_if(dot_product, tables::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
    int has_i8mm = 0;
    size_t size = sizeof has_i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
    add_if(has_i8mm, tables::i8mm);
    add_if(true, tables::neon);
#endif
    add_if(true, tables::portable);
    return sets;
}

}  // namespace

const InstructionSets& instruction_sets() {
    static const InstructionSets sets = detect();
    return sets;
}

}  // namespace treadle
