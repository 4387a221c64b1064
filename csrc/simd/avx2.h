// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "simd/types.h"

namespace {

constexpr int kRegisters = 16;
constexpr int kFloatTileRows = 6;
constexpr int kQuantizedTileRows = 4;
constexpr int kWeightOffset = 128;
constexpr bool kNarrowSums = true;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats load_f16(const void* source) {
    return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)));
}

INLINE void store_f16(void* target, Floats x) {
    _mm_storeu_si128(static_cast<__m128i*>(target), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(activations));
    sums = Ints(_mm256_add_epi16(__m256i(sums), pairs));
    asm("" : "+x"(sums));  // or the compiler regroups the additions and runs out of registers
    return sums;
}

INLINE Ints widen_sums(Ints sums) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    sums += Ints(_mm256_madd_epi16(__m256i(weights), __m256i(activations)));
    asm("" : "+x"(sums));
    return sums;
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(nibbles)));
}

}  // namespace
