// The vector types, at the width that the including header has chosen.
//
// All kernel code is in unnamed namespaces and uses no template of the standard library. A shared
// inline function could be linked from another instruction set's object, and crash an older CPU.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

namespace {

constexpr int kLanes = TREADLE_LANES;
constexpr int kVectorBytes = kLanes * 4;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));

template <class T = Floats>
INLINE T load(const void* source) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* target, T value) {
    std::memcpy(target, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }

// Both give `b` if either is NaN.
template <class T>
INLINE T larger(T a, T b) {
    return a > b ? a : b;
}

template <class T>
INLINE T smaller(T a, T b) {
    return a < b ? a : b;
}

}  // namespace
