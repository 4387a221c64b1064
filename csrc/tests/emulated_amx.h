// simd/amx.h in plain loops. It aborts where the hardware would fault, and reads all that it would.
#pragma once

#include <cmath>
#include <cstdlib>
#include <initializer_list>

namespace {

inline float bf16_half(uint32_t pair, int which) {
    const uint32_t bits = which ? pair & 0xffff0000 : pair << 16;
    return bits & 0x7f800000 ? load<float>(&bits) : 0;  // a denormal counts as zero
}

inline Floats dot_bf16(Floats sums, Ints weights, Ints activations) {
    for (int i = 0; i < kLanes; i++) {
        for (int which : {1, 0}) {
            sums[i] = sums[i] + bf16_half(weights[i], which) * bf16_half(activations[i], which);
        }
    }
    return sums;
}

thread_local bool has_tiles = false;
thread_local uint32_t tile_words[8][kAmxRows][kLanes];

inline auto& tile_at(int index) {
    if (!has_tiles) std::abort();
    return tile_words[index];
}

inline void configure_tiles(const TileConfig& config) {
    TileConfig whole = {1};
    for (int i = 0; i < 8; i++) whole.row_bytes[i] = kVectorBytes, whole.rows[i] = kAmxRows;
    if (sizeof config != 64 || std::memcmp(&config, &whole, 64)) std::abort();
    std::memset(tile_words, 0, sizeof tile_words);
    has_tiles = true;
}

inline void release_tiles() { has_tiles = false; }

template <int T>
void zero_tile() {
    std::memset(tile_at(T), 0, sizeof tile_at(T));
}

template <int T>
void load_tile(const void* source, size_t stride) {
    for (int row = 0; row < kAmxRows; row++)
        std::memcpy(tile_at(T)[row], static_cast<const char*>(source) + row * stride, kVectorBytes);
}

template <int T>
void store_tile(void* target, size_t stride) {
    for (int row = 0; row < kAmxRows; row++)
        std::memcpy(static_cast<char*>(target) + row * stride, tile_at(T)[row], kVectorBytes);
}

template <bool IsBF16, int Sums, int Inputs, int Weights>
void multiply_tiles() {
    static_assert(Sums != Inputs && Sums != Weights && Inputs != Weights);
    auto &sums = tile_at(Sums), &inputs = tile_at(Inputs), &weights = tile_at(Weights);
    for (int row = 0; row < kAmxRows; row++) {
        for (int channel = 0; channel < kLanes; channel++) {
            uint32_t& sum = sums[row][channel];
            float halves[2] = {};
            for (int k = 0; k < kLanes; k++) {
                const uint32_t x = inputs[row][k], w = weights[k][channel];
                for (int i = 0; IsBF16 && i < 2; i++) halves[i] += bf16_half(x, i) * bf16_half(w, i);
                for (int i = 0; !IsBF16 && i < 32; i += 8) sum += int8_t(x >> i) * uint8_t(w >> i);
            }
            if (IsBF16) store(&sum, load<float>(&sum) + (halves[0] + halves[1]));
        }
    }
}

}  // namespace
