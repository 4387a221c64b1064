// Attention over one block of the KV cache, and the merging of blocks.
//
// A row's result depends on its own query and visible positions alone. Other positions get a
// weight of exactly 0, and have no part in the top score, to which the weights are scaled.
#pragma once

#include "kernels/kv_formats.h"

namespace {

// A tile is at least a page wide, and its sums fit in the registers.
constexpr int kAttentionTileRows = kRegisters >= 32 || kLanes >= 8 ? 6 : 3;

template <int Rows>
constexpr int kTileVectors = Rows <= 3 || kRegisters >= 32 ? 4 : 2;

// A tile works on whole pages, and whole vectors of weights.
template <class Kv>
constexpr int kPositionUnit = Kv::kDepth * kLanes > kPageSize ? Kv::kDepth * kLanes : kPageSize;

// Prefetches the next block in step with the work on this one, so that memory is never idle.
struct Lookahead {
    static constexpr size_t kOne = 1 << 16;
    const uint8_t* const* pages;
    size_t rate, due, offset;

    // The products read each byte of the block once a tile, and take three quarters of the time.
    static Lookahead of(const AttentionBlock& block, int tiles) {
        return {block.next_pages, kOne * 3 / 4 / (tiles * kBlockPages), 0, 0};
    }

    // Work is measured in bytes that a product has read, or could have in that time.
    INLINE void advance(size_t work) { fetch_to((due += work * rate) / kOne); }

    INLINE void fetch_to(size_t end) {
        for (; offset < end; offset += 64) {
            UNROLL for (int i = 0; i < kBlockPages; i++) __builtin_prefetch(pages[i] + offset, 0, 2);
        }
    }
};

// A few rows on their way through a block.
template <class Kv>
struct AttentionTile {
    // For each position. A value's scale goes into its weight, so that the sum needs none.
    alignas(64) float key_steps[kBlockSize], value_logs[kBlockSize], value_inverses[kBlockSize];
    alignas(64) float scores[kAttentionTileRows][kBlockSize];  // at first, the bits of `Sums`
    alignas(64) typename Kv::Operand weights[kAttentionTileRows][kBlockSize];
    alignas(64) float keep[kMaxLanes], take[kMaxLanes];  // see `merge_factors`
    const uint8_t* const* pages;
    Lookahead ahead;
    const float* queries;
    float* partials;
    int head_dim, positions;  // whole units, past which no row sees anything
};

// sums[row][v] += word(row) * vector(v). Only the shorter side is held in registers.
template <class Kv, auto Add, class Sums, int Rows, int Vectors, class Word, class Vector>
INLINE void add_tile(Sums (&sums)[Rows][Vectors], Word word, Vector vector) {
    const auto spread = [&](int row) INLINED {
        if constexpr (Kv::kIntegers) return splat(load<int32_t>(word(row)));
        else return splat(load<float>(word(row)));
    };
    if constexpr (Vectors <= Rows) {
        Sums held[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) held[v] = vector(v);
        UNROLL for (int row = 0; row < Rows; row++) {
            const Sums x = spread(row);
            UNROLL for (int v = 0; v < Vectors; v++) sums[row][v] = Add(sums[row][v], x, held[v]);
        }
    } else {
        Sums held[Rows];
        UNROLL for (int row = 0; row < Rows; row++) held[row] = spread(row);
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Sums codes = vector(v);
            UNROLL for (int row = 0; row < Rows; row++) {
                sums[row][v] = Add(sums[row][v], held[row], codes);
            }
        }
    }
}

template <int Rows, class Kv>
__attribute__((noinline)) void score(AttentionTile<Kv>& tile) {
    constexpr int kVectors = kTileVectors<Rows>, kPerPage = kPageSize / kLanes;
    constexpr int kRead = kLanes * Kv::kLaneBytes;
    const size_t stride = partial_size(tile.head_dim), width = padded(tile.head_dim);
    const size_t words = width / Kv::kDepth;
    for (int first = 0; first < tile.positions; first += kVectors * kLanes) {
        const uint8_t* pages[kVectors / kPerPage];
        std::memcpy(pages, tile.pages + first / kPageSize, sizeof pages);
        for (size_t word = 0, run = 0; word < words; run++) {
            typename Kv::Sums sums[Rows][kVectors] = {};
            if constexpr (Kv::kKeyOffset != 0) {
                UNROLL for (int row = 0; row < Rows; row++) {
                    const int32_t start = load<int32_t>(tile.queries + row * stride + words + run);
                    UNROLL for (int v = 0; v < kVectors; v++) sums[row][v] = splat(start);
                }
            }
            const auto queries = [&](int row) INLINED { return tile.queries + row * stride + word; };
            const auto keys = [&](int v) INLINED {
                const size_t offset = Kv::kKeysAt + (word * kPerPage + v % kPerPage) * kRead;
                return Kv::load_codes(pages[v / kPerPage] + offset);
            };
            do {
                tile.ahead.advance(kRunWords * kVectors * kRead);
                const size_t end = smaller(word + kRunWords, words);
                do add_tile<Kv, Kv::add_scores>(sums, queries, keys);
                while (++word < end);
            } while (!Kv::kNarrow && word < words);
            UNROLL for (int row = 0; row < Rows; row++) {
                UNROLL for (int v = 0; v < kVectors; v++) {
                    float* scores = tile.scores[row] + first + v * kLanes;
                    if constexpr (Kv::kNarrow) {
                        sums[row][v] = widen_sums(sums[row][v]);
                        if (run > 0) sums[row][v] += load<Ints>(scores);
                    }
                    store(scores, sums[row][v]);
                }
            }
        }
    }
}

// Integer weights are packed `kDepth` vectors at a time, and by no move between stretches of 128
// bits, which would be slow. So each stretch holds four neighbours from each vector in turn.
template <class Kv>
constexpr size_t weight_index(size_t position) {
    constexpr size_t kPacked = Kv::kDepth * kLanes;
    return position / kPacked * kPacked + position % kLanes / 4 * 4 * Kv::kDepth +
           position % kPacked / kLanes * 4 + position % 4;
}

template <class Kv>
INLINE void store_weights(typename Kv::Operand* target, const Floats* weights) {
    typedef typename Kv::Operand Operands __attribute__((vector_size(kVectorBytes)));
    constexpr int kDepth = Kv::kDepth, kStretch = 4 * kDepth;
    Words words = {}, rounders = {};
    UNROLL for (int v = 0; v < kDepth; v++) {
        words += Words(weights[v] + kRounder) << (32 / kDepth * v);
        rounders += Words(splat(kRounder)) << (32 / kDepth * v);
    }
    words -= rounders;
    if (Kv::kWeightShift) words ^= 0x80808080;
    Operands order, packed;
    for (int i = 0; i < kDepth * kLanes; i++) {
        order[i] = i / kStretch * kStretch + i % 4 * kDepth + i % kStretch / 4;
    }
#ifdef __clang__
    for (int i = 0; i < kDepth * kLanes; i++) packed[i] = Operands(words)[order[i]];
#else
    packed = __builtin_shuffle(Operands(words), order);
#endif
    store(target, packed);
}

// A total and a partial result are merged as `total * keep + partial * take`.
INLINE void merge_factors(Floats total_top, Floats partial_top, Floats& keep, Floats& take) {
    const Floats top = larger(total_top, partial_top);
    keep = power_of_two(total_top - top), take = power_of_two(partial_top - top);
}

INLINE void merge_vector(float* total, float keep, Floats partial, float take) {
    store(total, multiply_add(load(total), splat(keep), partial * take));
}

// Turns scores into weights, and merges their top and their sum into the partial results.
template <class Kv, class Positions>
INLINE void weigh(AttentionTile<Kv>& tile, int rows, const Range* visible, Positions positions) {
    const int width = padded(tile.head_dim), stride = partial_size(tile.head_dim);
    float* const partials = tile.partials;
    Ints lanes;
    UNROLL for (int i = 0; i < kLanes; i++) lanes[i] = i;
    const size_t pass_work = Kv::values_at(width) * 4 / 3;
    tile.ahead.advance(pass_work);
    for (int row = 0; row < rows; row++) {
        const float step = Kv::kIntegers ? tile.queries[row * stride + width] : 1;
        Floats tops = splat(-kInfinity);
        UNROLL for (int i = 0; i < positions.value; i += kLanes) {
            Floats x = load(tile.scores[row] + i);
            if constexpr (Kv::kIntegers) {
                x = __builtin_convertvector(Ints(x), Floats) * load(tile.key_steps + i);
                x = multiply_add(x, splat(step), load(tile.value_logs + i));
            }
            if (visible) {
                x = lanes >= visible[row].first - i ? x : splat(-kInfinity);
                x = lanes < visible[row].end - i ? x : splat(-kInfinity);
            }
            store(tile.scores[row] + i, x);
            tops = larger(tops, x);
        }
        float& total_top = partials[row * stride + top_score_at(tile.head_dim)];
        tile.keep[row] = total_top, tile.take[row] = largest_lane(tops);
        total_top = larger(total_top, tile.take[row]);
    }
    tile.ahead.advance(pass_work);
    LaneSums sums[kAttentionTileRows];
    for (int row = 0; row < rows; row++) {
        const float top = tile.take[row];
        LaneSums row_sums = {};
        UNROLL for (int first = 0; first < positions.value; first += kPositionUnit<Kv>) {
            Floats weights[kPositionUnit<Kv> / kLanes];
            UNROLL for (int v = 0; v < kPositionUnit<Kv> / kLanes; v++) {
                const int i = first + v * kLanes;
                const Floats x = load(tile.scores[row] + i) - top;
                Floats& sum = row_sums.vectors[v % LaneSums::kVectors];
                if constexpr (Kv::kIntegers) {
                    weights[v] = power_of_two<3>(x, Kv::kLargestWeight);
                    sum = multiply_add(weights[v], load(tile.value_inverses + i), sum);
                    if (const int from = v + 1 - Kv::kDepth; from % Kv::kDepth == 0) {
                        store_weights<Kv>(&tile.weights[row][first + from * kLanes], &weights[from]);
                    }
                } else {
                    weights[v] = power_of_two(x);
                    sum += weights[v];
                    store(tile.weights[row] + i, weights[v]);
                }
            }
        }
        sums[row] = row_sums;
    }
    tile.ahead.advance(pass_work);
    for (int row = 0; row < rows; row += kLanes) {
        Floats keep, take;
        merge_factors(load(tile.keep + row), load(tile.take + row), keep, take);
        store(tile.keep + row, keep), store(tile.take + row, take);
    }
    for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < LaneSums::kVectors; v++) {
            merge_vector(partials + row * stride + width + v * kLanes, tile.keep[row],
                         sums[row].vectors[v], tile.take[row]);
        }
    }
}

template <int Rows, int Vectors, class Kv>
INLINE void mix_dims(AttentionTile<Kv>& tile, int first_dim) {
    constexpr int kRead = kLanes * Kv::kLaneBytes;
    constexpr bool kShifted = Kv::kWeightShift != 0;
    static constexpr int8_t kShifts[4] = {-128, -128, -128, -128};
    const size_t width = padded(tile.head_dim), stride = partial_size(tile.head_dim);
    const size_t values_at = Kv::values_at(width) + first_dim * Kv::kLaneBytes;
    // The row after the last is what the shift adds to each of the others.
    typename Kv::Sums sums[Rows + kShifted][Vectors] = {};
    size_t page = 0;
    do {
        tile.ahead.advance(kPageSize / Kv::kDepth * Vectors * kRead);
        const uint8_t* values = tile.pages[page] + values_at;
        const size_t weights_at = weight_index<Kv>(page * kPageSize);
        _Pragma("GCC unroll 4")
        for (size_t slot = 0; slot < kPageSize; slot += Kv::kDepth) {
            add_tile<Kv, Kv::add_values>(
                sums,
                [&](int row) INLINED -> const void* {
                    if (row == Rows) return kShifts;
                    return tile.weights[row] + weights_at + weight_index<Kv>(slot);
                },
                [&](int v) INLINED { return Kv::load_codes(values + v * kRead); });
            values += width * Kv::kLaneBytes;
        }
    } while (++page < size_t(tile.positions) / kPageSize);
    float* total = tile.partials + first_dim;
    UNROLL for (int row = 0; row < Rows; row++, total += stride) {
        const float keep = tile.keep[row], take = tile.take[row];
        UNROLL for (int v = 0; v < Vectors; v++) {
            if constexpr (kShifted) sums[row][v] -= sums[Rows][v];
            merge_vector(total + v * kLanes, keep, __builtin_convertvector(sums[row][v], Floats),
                         take);
        }
    }
}

template <int Rows, class Kv>
__attribute__((noinline)) void mix_values(AttentionTile<Kv>& tile) {
    constexpr int kVectors = kTileVectors<Rows>;
    const int width = padded(tile.head_dim);
    int dim = 0;
    for (; dim + kVectors * kLanes <= width; dim += kVectors * kLanes) {
        mix_dims<Rows, kVectors>(tile, dim);
    }
    if constexpr (kVectors * kLanes > kMaxLanes) {
        for (; dim < width; dim += kMaxLanes) mix_dims<Rows, kMaxLanes / kLanes>(tile, dim);
    }
}

template <class Kv>
void attend_block(const AttentionBlock& block, float* partials) {
    AttentionTile<Kv> tile;
    tile.head_dim = block.head_dim;
    tile.pages = block.pages;
    const int tiles = ceil_div(block.rows, kAttentionTileRows);
    const size_t page_bytes = 2 * Kv::values_at(padded(block.head_dim)) - Kv::kKeysAt;
    tile.ahead = Lookahead::of(block, tiles);
    std::memset(tile.keep, 0, sizeof tile.keep), std::memset(tile.take, 0, sizeof tile.take);
    const auto positions_for = [&](int first_row, int rows) {
        int end = block.visible ? 0 : kBlockSize;
        for (int row = first_row; block.visible && row < first_row + rows; row++) {
            end = larger(end, block.visible[row].end);
        }
        return ceil_div(end, kPositionUnit<Kv>) * kPositionUnit<Kv>;
    };
    for (int i = 0, end = Kv::kIntegers ? positions_for(0, block.rows) : 0; i < end; i += kLanes) {
        const uint8_t* scales = block.pages[i / kPageSize] + i % kPageSize * sizeof(uint16_t);
        const Floats logs = load_f16(scales + kPageSize * sizeof(uint16_t));
        store(tile.key_steps + i, power_of_two(load_f16(scales)));
        store(tile.value_logs + i, logs), store(tile.value_inverses + i, power_of_two(-logs));
        tile.ahead.advance(page_bytes * kLanes / 256);
    }
    for (int index = 0, row = 0; index < tiles; index++) {
        const int rows = ceil_div(block.rows - row, tiles - index);
        tile.queries = block.queries + row * partial_size(block.head_dim);
        tile.partials = partials + row * partial_size(block.head_dim);
        tile.positions = positions_for(row, rows);
        with_constant<kAttentionTileRows>(rows, [&](auto count) { score<count.value>(tile); });
        struct {
            int value;
        } const some = {tile.positions};
        if (block.visible) weigh(tile, rows, block.visible + row, some);
        else weigh(tile, rows, nullptr, Count<kBlockSize>{});
        with_constant<kAttentionTileRows>(rows, [&](auto count) { mix_values<count.value>(tile); });
        row += rows;
    }
    tile.ahead.fetch_to(page_bytes);
}

void merge_partials(float* total, const float* partial, int rows, int head_dim) {
    const int top_at = top_score_at(head_dim), stride = partial_size(head_dim);
    for (int row = 0; row < rows; row++, total += stride, partial += stride) {
        Floats keep, take;
        merge_factors(splat(total[top_at]), splat(partial[top_at]), keep, take);
        for (int i = 0; i < top_at; i += kLanes) {
            merge_vector(total + i, keep[0], load(partial + i), take[0]);
        }
        total[top_at] = larger(total[top_at], partial[top_at]);
    }
}

template <class Kv>
void finish_attention(float* total, int head_dim, float sink, float* output) {
    const float lead = smaller(sink * kLog2E - total[top_score_at(head_dim)], 100.f);
    const float sink_weight = power_of_two(splat(lead), Kv::kIntegers ? Kv::kLargestWeight : 1)[0];
    const float scale = 1 / (load<LaneSums>(total + padded(head_dim)).total() + sink_weight);
    if (Kv::kBytes) rotate_evenly(total, padded(head_dim));
    for_each_vector(head_dim, [&](int at, int lanes) INLINED {
        store_first(output + at, lanes, load(total + at) * scale);
    });
}

template <class Kv>
constexpr AttentionKernels kAttention = {store_head<Kv>, prepare_query<Kv>, attend_block<Kv>,
                                         finish_attention<Kv>};

}  // namespace
