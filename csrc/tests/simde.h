// The x86 intrinsics that the kernels use, from SIMDe, so that any machine can test them.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

// SIMDe would round the product too.
template <class Vector>
static inline Vector fused_multiply_add(Vector a, Vector b, Vector c) {
    for (unsigned i = 0; i < sizeof a / sizeof a[0]; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
}

#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fused_multiply_add
#define _mm512_fmadd_ps fused_multiply_add

// SIMDe 0.7 converts f16 at 256 bits only.
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph

static inline simde__m512 _mm512_cvtph_ps(simde__m256i x) {
    simde__m128i halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    const simde__m256 floats[2] = {simde_mm256_cvtph_ps(halves[0]),
                                   simde_mm256_cvtph_ps(halves[1])};
    simde__m512 result;
    __builtin_memcpy(&result, floats, sizeof result);
    return result;
}

static inline simde__m256i _mm512_cvtps_ph(simde__m512 x, int) {
    simde__m256 floats[2];
    __builtin_memcpy(floats, &x, sizeof x);
    const simde__m128i halves[2] = {simde_mm256_cvtps_ph(floats[0], 0),
                                    simde_mm256_cvtps_ph(floats[1], 0)};
    simde__m256i result;
    __builtin_memcpy(&result, halves, sizeof result);
    return result;
}
