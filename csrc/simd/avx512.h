// AVX-512, with VNNI if TREADLE_VNNI is defined.
#pragma once

#ifdef TREADLE_SIMDE
#include "tests/simde.h"
#else
#include <immintrin.h>
#endif

#define TREADLE_LANES 16
#include "simd/types.h"

namespace {

constexpr int kRegisters = 32;
constexpr int kFloatTileRows = 12;
constexpr int kWeightOffset = 128;
constexpr int kStreams = 2;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_f16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }

INLINE void store_f16(void* target, Floats x) {
    store(target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    const __m512i entries = _mm512_broadcast_i32x4(load<__m128i>(table));
    return Ints(_mm512_shuffle_epi8(entries, __m512i(nibbles)));
}

#ifdef TREADLE_VNNI

constexpr int kIntegerTileRows = 8;
constexpr int kCodedTileRows = 6;
constexpr bool kNarrowSums = false;

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

INLINE Ints widen_sums(Ints sums) { return sums; }

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

#else

constexpr int kIntegerTileRows = 6;
constexpr int kCodedTileRows = 4;
constexpr bool kNarrowSums = true;

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    const __m512i pairs = _mm512_maddubs_epi16(__m512i(weights), __m512i(activations));
    sums = Ints(_mm512_add_epi16(__m512i(sums), pairs));
    asm("" : "+v"(sums));  // or the compiler regroups the additions and runs out of registers
    return sums;
}

INLINE Ints widen_sums(Ints sums) {
    return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}

INLINE Ints dot_signed_quads(Ints sums, Ints weights, Ints activations) {
    const __m512i w = __m512i(weights), x = __m512i(activations);
    const __m512i with_signs = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
    sums += widen_sums(Ints(_mm512_maddubs_epi16(_mm512_abs_epi8(w), with_signs)));
    asm("" : "+v"(sums));
    return sums;
}

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    sums += Ints(_mm512_madd_epi16(__m512i(weights), __m512i(activations)));
    asm("" : "+v"(sums));
    return sums;
}

#endif

}  // namespace
