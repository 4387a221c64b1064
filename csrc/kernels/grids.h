// Weights whose quads of magnitudes come from a grid, as in GGUF's IQ3 types.
//
// A record stays about the size of the file's blocks, and is decoded into one of 4-bit codes just
// before it is multiplied. For each group it has two steps of indices, a step of signs, and the
// scale. With a grid of 512, the two bytes that a scale's word has to spare hold the ninth bits.
#pragma once

#include "kernels/coded.h"

namespace {

constexpr int kPairLanes = 2 * kLanes;
typedef uint16_t Pairs __attribute__((vector_size(kVectorBytes)));

// Replaces each half of each lane with its entry.
template <int Size>
INLINE Pairs look_up_entries(const uint16_t* entries, Pairs indices) {
#if TREADLE_LANES == 16 && !defined(__clang__)
    if constexpr (Size == 2 * kPairLanes) {
        return __builtin_shuffle(load<Pairs>(entries), load<Pairs>(entries + kPairLanes), indices);
    } else {
        const Pairs low = look_up_entries<Size / 2>(entries, indices);
        const Pairs high = look_up_entries<Size / 2>(entries + Size / 2, indices);
        return (indices & uint16_t(Size / 2)) != 0 ? high : low;
    }
#else
    UNROLL for (int i = 0; i < kPairLanes; i++) indices[i] = entries[indices[i]];
    return indices;
#endif
}

struct GridLayout : CodedLayout<4, false, 8> {
    using Decoded = CodedLayout<4, false, 8>;
    static constexpr int kSignsAt = 4 * kVectorBytes, kScaleAt = 6 * kVectorBytes;
    static constexpr int kGroupBytes = kScaleAt + kVectorBytes;
    static constexpr int kMostDecodedBytes = kCodedGroups * (kCodeBytes + 2 * kVectorBytes);

    static constexpr size_t bytes(Coding coding, int columns) {
        return head_bytes(coding) + columns / kCodedSize * kGroupBytes;
    }

    // A decoded step holds quad `2 * step` in its low nibbles, and the next in its high ones.
    template <int Size>
    static INLINE void decode_group(const uint8_t* group, const uint16_t* entries, uint8_t* target) {
        const Words scale = load<Words>(group + kScaleAt);
        const Words ninths = (scale >> 16 & 0xff) | scale >> 24 << 16;
        UNROLL for (int i = 0; i < 8; i++) {
            const int step = i / 2, side = i % 2;
            const Words four = load<Words>(group + (step / 2 * 2 + side) * kVectorBytes);
            Words indices = four >> step % 2 * 8 & 0x00ff00ff;
            if (Size > 256) indices |= ninths << (8 - 4 * side - step) & 0x01000100;
            const Words both = Words(look_up_entries<Size>(entries, Pairs(indices)));
            const Words swapped = (both >> 12 ^ both) & 0xf0f0;
            const Words signs = load<Words>(group + kSignsAt + side * kVectorBytes) << (3 - step);
            store(target + i * kVectorBytes, (both ^ swapped ^ swapped << 12) | (signs & 0x88888888));
        }
        store(target + kCodeBytes, scale);
    }

    template <class Turn>
    static INLINE void decode(const uint8_t* record, Coding coding, int columns, uint8_t* target,
                              Turn turn) {
        for (size_t at = 0; at < head_bytes(coding); at += kVectorBytes)
            store(target + at, load<Words>(record + at));
        record += head_bytes(coding), target += head_bytes(coding);
        for (int at = 0; at < columns; at += kCodedSize) {
            turn();
            if (coding.grid->size > 256) decode_group<512>(record, coding.grid->entries, target);
            else decode_group<256>(record, coding.grid->entries, target);
            record += kGroupBytes, target += kCodeBytes + kVectorBytes;
        }
    }

    static __attribute__((noinline)) void decode(const uint8_t* record, Coding coding, int columns,
                                                 uint8_t* target) {
        decode(record, coding, columns, target, [] {});
    }

    static __attribute__((noinline)) void decode_ahead(const Tile& tile, int panel, uint8_t* target) {
        Tile own = tile;
        own.prefetch_at += tile.records[panel] - tile.records[0];
        decode(tile.records[panel], tile.coding, tile.columns, target, [&]() INLINED { own.prefetch<1>(); });
    }

    template <int Rows, int Panels>
    static void add(Tile& tile) {
        alignas(kLineBytes) uint8_t records[Panels][kMostDecodedBytes];
        Tile decoded = {{}, tile.coding, tile.columns, tile.inputs, tile.sums, 0, 0};
        for (int i = 0; i < Panels; i++) decode_ahead(tile, i, records[i]), decoded.records[i] = records[i];
        tile.prefetch_at += tile.columns / kCodedSize * tile.prefetch_bytes;
        Decoded::add<Rows, Panels>(decoded);
    }

    static void expand(const uint8_t* record, Coding coding, int columns, uint8_t* target) {
        alignas(kLineBytes) uint8_t decoded[kMostDecodedBytes];
        decode(record, coding, columns, decoded);
        Decoded::expand(decoded, coding, columns, target);
    }

    static void unpack(const uint8_t* record, Coding coding, int channel, int columns, float* output) {
        alignas(kLineBytes) uint8_t decoded[kMostDecodedBytes];
        decode(record, coding, columns, decoded);
        Decoded::unpack(decoded, coding, channel, columns, output);
    }

    static void pack_group(uint8_t* record, Coding coding, int channel, int index,
                           const CodedGroup& source) {
        uint8_t* group = record + head_bytes(coding) + index * kGroupBytes;
        pack_factors(record + units_at(coding, index), group + kScaleAt, coding, channel, source);
        uint32_t signs = 0;
        for (int quad = 0; quad < kCodedQuads; quad++) {
            const int step = quad / 2, is_high = quad % 2, entry = source.grid_indices[quad];
            group[step / 2 * 2 * kVectorBytes + 4 * channel + 2 * is_high + step % 2] = entry;
            for (int i = 0; i < 4; i++)
                signs |= uint32_t(source.codes[4 * quad + i] >> 3) << (8 * i + 4 * is_high + step);
            if (coding.grid->size <= 256) continue;
            uint8_t& ninths = group[kScaleAt + channel % kLanes * 4 + 2 + is_high];
            const int bit = channel / kLanes * 4 + step;
            ninths = (ninths & ~(1 << bit)) | entry >> 8 << bit;
        }
        store(group + kSignsAt + 4 * channel, signs);
    }
};

}  // namespace
