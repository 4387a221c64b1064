// AVX-512 with VNNI. TREADLE_SIMDE emulates it, so that any machine can test it.
#pragma once

#ifdef TREADLE_SIMDE
#include "tests/simde_avx512.h"
#else
#include <immintrin.h>
#endif

#define TREADLE_LANES 16
#include "simd/types.h"

namespace {

constexpr int kRegisters = 32;
constexpr int kFloatTileRows = 12;
constexpr int kQuantizedTileRows = 6;
constexpr int kWeightOffset = 128;
constexpr bool kNarrowSums = false;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_f16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }

INLINE void store_f16(void* target, Floats x) {
    store(target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

INLINE Ints widen_sums(Ints sums) { return sums; }

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    const __m512i entries = _mm512_broadcast_i32x4(load<__m128i>(table));
    return Ints(_mm512_shuffle_epi8(entries, __m512i(nibbles)));
}

}  // namespace
