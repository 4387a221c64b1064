// The instructions that newer CPUs add to AVX-512: a bf16 dot product, and AMX's tiles.
//
// They are assembly because gcc's tile intrinsics hide from it that they read memory. That also
// lets the rest of the kernels be compiled once for all of these CPUs.
#pragma once

#include "simd/avx512.h"

namespace {

constexpr int kAmxRows = 16;  // each of the eight tiles has so many rows of 64 bytes

struct TileConfig {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

#ifndef TREADLE_SIMDE

INLINE Floats dot_bf16(Floats sums, Ints weights, Ints activations) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
    return sums;
}

INLINE void configure_tiles(const TileConfig& config) {
    asm volatile("ldtilecfg %0" ::"m"(config) : "memory");
}

INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int T>
INLINE void zero_tile() {
    asm volatile("tilezero %%tmm%c0" ::"i"(T));
}

template <int T>
INLINE void load_tile(const void* source, size_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(T), "r"(source), "r"(stride) : "memory");
}

template <int T>
INLINE void store_tile(void* target, size_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(T), "r"(target), "r"(stride) : "memory");
}

// Sums += Inputs * Weights: in bf16, or signed bytes times unsigned ones.
template <bool IsBF16, int Sums, int Inputs, int Weights>
INLINE void multiply_tiles() {
    if constexpr (IsBF16)
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
    else asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

#endif

}  // namespace

#ifdef TREADLE_SIMDE
#include "tests/emulated_amx.h"
#endif
