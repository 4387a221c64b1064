// Panels of weights times every row of activations, a tile of rows at a time.
//
// A row or two are bound by memory. Their tile takes turns among several panels, since the hardware
// fetches a few streams faster than one, and faster still without prefetch instructions. More rows
// have arithmetic to do meanwhile: their tiles reuse one panel, and prefetch the next between them.
#pragma once

#include "kernels/formats.h"

namespace {

constexpr int kLineBytes = 64;
constexpr int kPrefetchDistance = 2048;  // for a lone tile, which has no other to hide behind

// The tiles' common work, and how far they have got.
struct Job {
    const Product& product;
    int first_panel, panels;
    const uint8_t* weights;
    int first_row = 0;
    uintptr_t prefetch_at = 0;
    int prefetch_bytes = 0;  // at each turn
};

__attribute__((noinline)) void write_tile(const Job& job, int panel, int rows,
                                          const Floats (*sums)[2]) {
    const Product& product = job.product;
    const float* bias = product.bias ? product.bias + panel * kPanelWidth : nullptr;
    const Activation activation = product.activation;
    const bool gated = product.gated;
    const size_t stride = product.output_stride;
    float* output =
        product.output + job.first_row * stride + panel * (gated ? kLanes : kPanelWidth);
    for (int row = 0; row < rows; row++, output += stride) {
        Floats left = sums[row][0], right = sums[row][1];
        if (bias) left += load(bias), right += load(bias + kLanes);
        if (gated) {
            store(output, activate(left, activation) * right);
        } else {
            store(output, activate(left, activation));
            store(output + kLanes, activate(right, activation));
        }
    }
}

// `add_turn(weights, turn, sums)` adds the next `turn_bytes` of one panel to its sums.
template <int Rows, class AddTurn>
INLINE void run_tile(Job& job, int turns, size_t turn_bytes, AddTurn add_turn) {
    constexpr bool kStreams = Rows <= kStreamingRows;
    const size_t panels = kStreams ? job.panels : 1, panel_bytes = job.product.weights.panel_bytes;
    const size_t prefetch_bytes = job.prefetch_bytes;
    uintptr_t prefetch_at = job.prefetch_at;
    const uint8_t* weights = job.weights;
    Floats sums[kStreams ? kMaxStreams : 1][Rows][2];
    for (size_t panel = 0; panel < panels; panel++) {
        UNROLL for (int row = 0; row < Rows; row++)
            sums[panel][row][0] = sums[panel][row][1] = Floats{};
    }
    for (int turn = 0; turn < turns; turn++, weights += turn_bytes, prefetch_at += prefetch_bytes) {
        for (size_t at = 0; at < prefetch_bytes; at += kLineBytes) {
            __builtin_prefetch(reinterpret_cast<const void*>(prefetch_at + at));
        }
        for (size_t panel = 0; panel < panels; panel++) {
            // Without this the compiler hoists every activation out of the loop, and spills them.
            if (kStreams) asm volatile("" ::: "memory");
            add_turn(weights + panel * panel_bytes, turn, sums[panel]);
        }
    }
    for (size_t panel = 0; panel < panels; panel++) {
        Floats copy[Rows][2];  // so that the sums themselves can stay in registers
        UNROLL for (int row = 0; row < Rows; row++)
            copy[row][0] = sums[panel][row][0], copy[row][1] = sums[panel][row][1];
        write_tile(job, job.first_panel + panel, Rows, copy);
    }
    job.prefetch_at = prefetch_at;
}

constexpr int kStepsPerTurn = 16;

template <class Layout, int Rows>
__attribute__((noinline)) void float_tile(Job& job) {
    const int columns = job.product.weights.columns;
    const size_t stride = job.product.input_stride;
    const float* first_input = job.product.input + job.first_row * stride;
    const auto add_turn = [&](const uint8_t* step, int turn, Floats(&totals)[Rows][2]) INLINED {
        Floats sums[Rows][2];
        UNROLL for (int row = 0; row < Rows; row++)
            sums[row][0] = totals[row][0], sums[row][1] = totals[row][1];
        const float* inputs[Rows];
        UNROLL for (int row = 0; row < Rows; row++) {
            inputs[row] = first_input + row * stride + turn * kStepsPerTurn;
            asm("" : "+r"(inputs[row]));  // or the compiler keeps each step's address on the stack
        }
        const auto add_step = [&](size_t i) INLINED {
            add_outer_product(
                sums, [&](int row) { return inputs[row][i]; },
                [&](int side) { return Layout::read(step + i * Layout::kStepBytes, side); });
        };
        const int left = columns - turn * kStepsPerTurn;
        if (__builtin_expect(left >= kStepsPerTurn, true)) {
            UNROLL for (int i = 0; i < kStepsPerTurn; i++) add_step(i);
        } else {
            _Pragma("GCC unroll 1") for (int i = 0; i < left; i++) add_step(i);
        }
        UNROLL for (int row = 0; row < Rows; row++)
            totals[row][0] = sums[row][0], totals[row][1] = sums[row][1];
    };
    run_tile<Rows>(job, ceil_div(columns, kStepsPerTurn), kStepsPerTurn * Layout::kStepBytes,
                   add_turn);
}

template <class Layout, int Rows>
__attribute__((noinline)) void integer_tile(Job& job) {
    constexpr int kRuns = kNarrowSums ? 2 : 1, kRunQuads = kQuads / kRuns;
    const int groups = ceil_div(job.product.weights.columns, kGroupSize);
    const QuantizedGroup* first_input = job.product.quantized + size_t(job.first_row) * groups;
    const auto add_turn = [&](const uint8_t* record, int group, Floats(&sums)[Rows][2]) INLINED {
        const QuantizedGroup* input = first_input + group * kQuantizedTileRows;
        Ints dots[Rows][2] = {};
        UNROLL for (int run = 0; run < kRuns; run++) {
            Ints partial[Rows][2];
            UNROLL for (int row = 0; row < Rows; row++) {
                partial[row][0] = partial[row][1] = splat(input[row].sums[run]);
            }
            UNROLL for (int quad = run * kRunQuads; quad < (run + 1) * kRunQuads; quad++) {
                const Ints left = Layout::read(record, quad, 0);
                const Ints right = Layout::read(record, quad, 1);
                UNROLL for (int row = 0; row < Rows; row++) {
                    const Ints activations = splat(input[row].words[quad]);
                    partial[row][0] = dot_quads(partial[row][0], left, activations);
                    partial[row][1] = dot_quads(partial[row][1], right, activations);
                }
            }
            UNROLL for (int row = 0; row < Rows; row++) {
                dots[row][0] += widen_sums(partial[row][0]);
                dots[row][1] += widen_sums(partial[row][1]);
            }
        }
        UNROLL for (int side = 0; side < 2; side++) {
            const Floats scales = BF16::read(record + Layout::kScalesAt, side);
            UNROLL for (int row = 0; row < Rows; row++) {
                const Floats dot = __builtin_convertvector(dots[row][side], Floats);
                sums[row][side] = multiply_add(dot, scales * input[row].scale, sums[row][side]);
            }
        }
    };
    run_tile<Rows>(job, groups, Layout::kRecordBytes, add_turn);
}

template <int Bits, int Rows>
__attribute__((noinline)) void coded_tile(Job& job) {
    constexpr int kHalfPairs = kCodedSize / 4;
    const Coding coding = job.product.weights.coding;
    const int groups = job.product.weights.columns / kCodedSize;
    const QuantizedGroup* first_input = job.product.quantized + size_t(job.first_row) * groups;
    const auto add_turn = [&](const uint8_t* record, int group, Floats(&sums)[Rows][2]) INLINED {
        const QuantizedGroup* input = first_input + group * kQuantizedTileRows;
        Ints dots[Rows][2] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int pair = half * kHalfPairs; pair < (half + 1) * kHalfPairs; pair++) {
                const Ints left = read_codes<Bits>(record, pair, 0);
                const Ints right = read_codes<Bits>(record, pair, 1);
                UNROLL for (int row = 0; row < Rows; row++) {
                    const Ints activations = splat(input[row].words[pair]);
                    dots[row][0] = dot_pairs(dots[row][0], left, activations);
                    dots[row][1] = dot_pairs(dots[row][1], right, activations);
                }
            }
            if (half == 0 && !coding.halves) continue;
            UNROLL for (int side = 0; side < 2; side++) {
                const Affine weights = read_affine(record, coding, half, side);
                UNROLL for (int row = 0; row < Rows; row++) {
                    const Floats total = splat(load<float>(&input[row].sums[half]));
                    const Floats dot = __builtin_convertvector(dots[row][side], Floats);
                    const Floats scaled = multiply_add(dot, weights.scale, weights.offset * total);
                    sums[row][side] =
                        multiply_add(scaled, splat(input[row].scale), sums[row][side]);
                    dots[row][side] = Ints{};
                }
            }
        }
    };
    run_tile<Rows>(job, groups, coded_record_bytes(coding), add_turn);
}

// Calls `tile(rows)` for each tile. Float tiles are of even height, since one of a row or two
// would wait on its own sums; quantized rows are stored in whole tiles.
template <int MostRows, bool Even, class Tile>
INLINE void for_each_tile(Job& job, int turn_bytes, Tile tile) {
    int tiles = ceil_div(job.product.rows, MostRows);
    job.prefetch_bytes = job.product.rows <= kStreamingRows ? 0 : ceil_div(turn_bytes, tiles);
    job.prefetch_at += tiles == 1 ? kPrefetchDistance : job.product.weights.panel_bytes;
    for (; tiles > 0; tiles--) {
        const int left = job.product.rows - job.first_row;
        const int height = Even ? ceil_div(left, tiles) : smaller(MostRows, left);
        with_constant<MostRows>(height, tile);
        job.first_row += height;
    }
}

template <class Layout>
void multiply_floats(Job& job) {
    for_each_tile<kFloatTileRows, true>(job, kStepsPerTurn * Layout::kStepBytes,
                                        [&](auto rows) { float_tile<Layout, rows.value>(job); });
}

template <class Layout, class Stored = Layout>
void multiply_integers(Job& job) {
    for_each_tile<kQuantizedTileRows, false>(
        job, Stored::kRecordBytes, [&](auto rows) { integer_tile<Layout, rows.value>(job); });
}

void multiply_coded(Job& job) {
    const Coding coding = job.product.weights.coding;
    with_bits(coding.bits, [&](auto bits) {
        for_each_tile<kQuantizedTileRows, false>(job, coded_record_bytes(coding), [&](auto rows) {
            coded_tile<decltype(bits)::value, rows.value>(job);
        });
    });
}

// With many tiles, it pays to look the levels up once.
void multiply_int4(Job& job, uint8_t* scratch) {
    if (job.product.rows <= 2 * kQuantizedTileRows) return multiply_integers<Int4>(job);
    const uint8_t *record = job.weights, *end = record + job.product.weights.panel_bytes;
    job.weights = scratch;
    for (; record != end; record += Int4::kRecordBytes, scratch += Int8::kRecordBytes) {
        UNROLL for (int quad = 0; quad < kQuads; quad++) {
            store(scratch + 2 * quad * kVectorBytes, Int4::read(record, quad, 0));
            store(scratch + (2 * quad + 1) * kVectorBytes, Int4::read(record, quad, 1));
        }
        store(scratch + Int8::kScalesAt, load<Words>(record + Int4::kScalesAt));
    }
    multiply_integers<Int8, Int4>(job);
}

void multiply(const Product& product, Range panels, uint8_t* scratch) {
    const Panels& weights = product.weights;
    const int at_once = product.rows <= kStreamingRows ? kMaxStreams : 1;
    for (int first = panels.first; first < panels.end; first += at_once) {
        Job job = {product, first, smaller(at_once, panels.end - first),
                   weights.data + first * weights.panel_bytes};
        job.prefetch_at = uintptr_t(job.weights);
        with_layout(weights.format, [&](auto layout) {
            using Layout = decltype(layout);
            if constexpr (is_float<Layout>) multiply_floats<Layout>(job);
            else if constexpr (std::is_same_v<Layout, Int4>) multiply_int4(job, scratch);
            else if constexpr (is_integer<Layout>) multiply_integers<Layout>(job);
            else multiply_coded(job);
        });
    }
}

}  // namespace
