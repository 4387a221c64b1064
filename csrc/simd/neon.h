// 64-bit ARM NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "simd/types.h"

namespace {

constexpr int kRegisters = 32;
constexpr int kFloatTileRows = 8;
constexpr int kIntegerTileRows = 8;
constexpr int kCodedTileRows = 6;
constexpr int kStreams = 2;
constexpr int kWeightOffset = 0;
constexpr bool kNarrowSums = false;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Floats load_f16(const void* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }

INLINE void store_f16(void* target, Floats x) { store(target, vcvt_f16_f32(x)); }

INLINE Ints dot_quads(Ints sums, Ints weights, Ints activations) {
    return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(activations));
}

INLINE Ints widen_sums(Ints sums) { return sums; }

INLINE Ints dot_pairs(Ints sums, Ints weights, Ints activations) {
    const int16x8_t a = vreinterpretq_s16_s32(weights), b = vreinterpretq_s16_s32(activations);
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
    return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(nibbles)));
}

}  // namespace
