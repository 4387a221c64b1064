// Kernels that work on one row of floats.
#pragma once

#include "kernels/math.h"

namespace {

void blend(const float* left, float left_scale, const float* right, float right_scale, int width,
           float* output) {
    for_each_vector(width, [&](int at, int lanes) INLINED {
        const Floats x = load_first(left + at, lanes), y = load_first(right + at, lanes);
        store_first(output + at, lanes, x * left_scale + y * right_scale);
    });
}

void gate(const float* values, const float* gates, Activation activation, int width,
          float* output) {
    for_each_vector(width, [&](int at, int lanes) INLINED {
        const Floats opening = activate(load_first(gates + at, lanes), activation);
        store_first(output + at, lanes, load_first(values + at, lanes) * opening);
    });
}

void soft_cap(float* values, float cap, int width) {
    for_each_vector(width, [&](int at, int lanes) INLINED {
        const Floats growth = exponential(load_first(values + at, lanes) * (2 / cap));
        store_first(values + at, lanes, (growth - 1.f) / (growth + 1.f) * cap);
    });
}

void normalize(const float* input, const float* weight, const float* bias, float eps, int width,
               float* output) {
    const auto add = [&](int at, int lanes, Floats sums) INLINED {
        return sums + load_first(input + at, lanes);
    };
    const float mean = bias ? sum_row(width, add) / width : 0;
    const float squares = sum_row(width, [&](int at, int lanes, Floats sums) INLINED {
        const Floats x = load_first(input + at, lanes, mean) - mean;
        return multiply_add(x, x, sums);
    });
    const float scale = 1 / __builtin_sqrtf(squares / width + eps);
    for_each_vector(width, [&](int at, int lanes) INLINED {
        Floats x = (load_first(input + at, lanes) - mean) * scale * load_first(weight + at, lanes);
        if (bias) x += load_first(bias + at, lanes);
        store_first(output + at, lanes, x);
    });
}

void rotate_head(float* head, const float* cosines, const float* sines, int pairs) {
    for_each_vector(pairs, [&](int at, int lanes) INLINED {
        const Floats x = load_first(head + at, lanes), y = load_first(head + pairs + at, lanes);
        const Floats cosine = load_first(cosines + at, lanes), sine = load_first(sines + at, lanes);
        store_first(head + at, lanes, x * cosine - y * sine);
        store_first(head + pairs + at, lanes, y * cosine + x * sine);
    });
}

int argmax(const float* values, int count) {
    // Finding the best stretch first keeps indices out of the main loop.
    constexpr int kStretch = 256;
    Ints has_nan = {};
    float best = -kInfinity;
    int index = 0;
    for (int first = 0; first < count; first += kStretch) {
        Floats top = splat(-kInfinity);
        for_each_vector(smaller(kStretch, count - first), [&](int at, int lanes) INLINED {
            const Floats x = load_first(values + first + at, lanes, -kInfinity);
            top = larger(x, top);
            has_nan |= x != x;
        });
        if (largest_lane(top) > best) best = largest_lane(top), index = first;
    }
    if (sum_lanes(has_nan)) return -1;
    while (values[index] != best) index++;
    return index;
}

float exponentiate(const float* values, int count, float top, float scale, float* output) {
    constexpr int kStretch = 1024;  // a float sum of a whole vocabulary would lose the small terms
    double total = 0;
    for (int first = 0; first < count; first += kStretch) {
        const int stretch = smaller(kStretch, count - first);
        total += sum_row(stretch, [&](int at, int lanes, Floats sums) INLINED {
            const Floats x = load_first(values + first + at, lanes, -kInfinity);
            const Floats weights = exponential((x - top) * scale);
            store_first(output + first + at, lanes, weights);
            return sums + weights;
        });
    }
    return total;
}

}  // namespace
