// The recurrent kernels. They take tokens one by one, so chunking cannot change a result.
#pragma once

#include "kernels/math.h"

namespace {

void convolve(const float* const* rows, const float* weights, int taps, int width,
              Activation activation, float* output) {
    for_each_vector(width, [&](int at, int lanes) INLINED {
        Floats sum = {};
        for (int tap = 0; tap < taps; tap++) {
            const Floats weight = load_first(weights + size_t(tap) * width + at, lanes);
            sum = multiply_add(load_first(rows[tap] + at, lanes), weight, sum);
        }
        store_first(output + at, lanes, activate(sum, activation));
    });
}

constexpr int kStripVectors = 4;

// The state's columns are independent, so a strip of them stays in the L1 cache for all tokens.
INLINE void delta_strip(const DeltaRun& run, int first_column, Floats (*state)[kStripVectors]) {
    const auto lanes_of = [&](int v) {
        return larger(0, smaller(kLanes, run.value_dim - first_column - v * kLanes));
    };
    for (size_t token = 0; token < size_t(run.tokens); token++) {
        const float* key = run.keys + token * run.input_stride;
        const float* query = run.queries + token * run.input_stride;
        const float* value = run.values + token * run.input_stride + first_column;
        const Floats decay = splat(run.decays[token]);

        Floats recalled[kStripVectors] = {}, change[kStripVectors], result[kStripVectors] = {};
        for (int i = 0; i < run.key_dim; i++) {
            UNROLL for (int v = 0; v < kStripVectors; v++) {
                recalled[v] = multiply_add(state[i][v], splat(key[i]), recalled[v]);
            }
        }
        UNROLL for (int v = 0; v < kStripVectors; v++) {
            const Floats wanted = load_first(value + v * kLanes, lanes_of(v));
            change[v] = (wanted - recalled[v] * decay) * run.rates[token];
        }
        for (int i = 0; i < run.key_dim; i++) {
            const Floats key_i = splat(key[i]), query_i = splat(query[i]);
            UNROLL for (int v = 0; v < kStripVectors; v++) {
                const Floats updated = multiply_add(change[v], key_i, state[i][v] * decay);
                state[i][v] = updated;
                result[v] = multiply_add(updated, query_i, result[v]);
            }
        }
        float* output = run.output + token * run.output_stride + first_column;
        UNROLL for (int v = 0; v < kStripVectors; v++) {
            store_first(output + v * kLanes, lanes_of(v), result[v]);
        }
    }
}

void delta_rule(const DeltaRun& run) {
    for (int first = 0; first < run.value_dim; first += kStripVectors * kLanes) {
        float* strip = run.state + size_t(first) * run.key_dim;
        delta_strip(run, first, reinterpret_cast<Floats(*)[kStripVectors]>(strip));
    }
}

}  // namespace
