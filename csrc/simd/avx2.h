// AVX2 with FMA and F16C, and with AVX-VNNI if TREADLE_VNNI is defined.
#pragma once

#ifdef TREADLE_SIMDE
#include "tests/simde.h"
#else
#include <immintrin.h>
#endif

#define TREADLE_LANES 8
#include "simd/types.h"

namespace {

constexpr int kRegisters = 16;
constexpr int kFloatTileRows = 6;
constexpr int kCodedTileRows = 4;
constexpr int kWeightOffset = 128;
constexpr int kStreams = 2;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats load_f16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

INLINE void store_f16(void* target, Floats x) {
    store(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return Ints(_mm256_shuffle_epi8(entries, __m256i(nibbles)));
}

#ifdef TREADLE_VNNI

constexpr int kIntegerTileRows = 6;
constexpr bool kNarrowSums = false;

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(activations)));
}

INLINE Ints widen_sums(Ints sums) { return sums; }

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(activations)));
}

#else

constexpr int kIntegerTileRows = 4;
constexpr bool kNarrowSums = true;

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(activations));
    sums = Ints(_mm256_add_epi16(__m256i(sums), pairs));
    asm("" : "+x"(sums));  // or the compiler regroups the additions and runs out of registers
    return sums;
}

INLINE Ints widen_sums(Ints sums) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

INLINE Ints dot_signed_quads(Ints sums, Ints weights, Ints activations) {
    const __m256i with_signs = _mm256_sign_epi8(__m256i(activations), __m256i(weights));
    sums += widen_sums(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), with_signs)));
    asm("" : "+x"(sums));
    return sums;
}

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    sums += Ints(_mm256_madd_epi16(__m256i(weights), __m256i(activations)));
    asm("" : "+x"(sums));
    return sums;
}

#endif

}  // namespace
