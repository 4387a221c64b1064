// The compiler's generic vectors, for any CPU. This file also says what each primitive means.
#pragma once

#define TREADLE_LANES 4
#include "simd/types.h"

namespace {

constexpr int kRegisters = 16;
constexpr int kFloatTileRows = 4;
constexpr int kIntegerTileRows = 4;
constexpr int kCodedTileRows = 4;
constexpr int kStreams = 2;         // panels that one row reads side by side
constexpr int kWeightOffset = 0;    // added to 8-bit weights where they must be unsigned
constexpr bool kNarrowSums = true;  // a lane of `dot_quads` is two sums of 16 bits, not one of 32

typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(kLanes * 4)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats load_f16(const void* source) {
    const Words bits = __builtin_convertvector(load<Halves>(source), Words);
    const Words magnitude = (bits & 0x7fff) << 13;
    const Words finite = Words(Floats(magnitude) * 0x1p112f);
    const Words special = Words(magnitude >= (0x7c00u << 13)) & 0x7f800000;
    return Floats(finite | special | (bits & 0x8000) << 16);
}

// For values within the range of f16 only.
INLINE void store_f16(void* target, Floats x) {
    const Words magnitude = Words(x) & 0x7fffffff;
    const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;
    const Words bits = (Floats(magnitude) < 0x1p-14f ? subnormal : normal) | (Words(x) >> 31 << 15);
    store(target, __builtin_convertvector(bits, Halves));
}

// Adds the products of each lane's four bytes to its sums.
INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    const auto even = [](Ints x) { return UnsignedShorts(Shorts(UnsignedShorts(x) << 8) >> 8); };
    const auto odd = [](Ints x) { return UnsignedShorts(Shorts(x) >> 8); };
    return Ints(UnsignedShorts(sums) + even(weights) * even(activations) +
                odd(weights) * odd(activations));
}

INLINE Ints widen_sums(Ints sums) { return (Ints(Words(sums) << 16) >> 16) + (sums >> 16); }

// With narrow sums only: the same for signed weights of any size, into sums of 32 bits.
INLINE Ints dot_signed_quads(Ints sums, Ints weights, Ints activations) {
    return sums + widen_sums(dot_quads(Ints{}, weights, activations));
}

// Adds the products of each lane's two 16-bit numbers to its sum.
INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    const auto low = [](Ints x) { return Ints(Words(x) << 16) >> 16; };
    return sums + low(weights) * low(activations) + (weights >> 16) * (activations >> 16);
}

// Replaces each byte, which is below 16, with its entry in the table.
INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    Bytes bytes = Bytes(nibbles);
    for (int i = 0; i < kLanes * 4; i++) bytes[i] = table[bytes[i]];
    return Ints(bytes);
}

}  // namespace
