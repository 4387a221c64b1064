// Kernels that work on one row of floats.
#pragma once

#include "kernels/math.h"

namespace {

void add(const float* left, const float* right, int width, float* output) {
    for_each_vector(width, [&](int at, int lanes) {
        store_first(output + at, lanes, load_first(left + at, lanes) + load_first(right + at, lanes));
    });
}

void rms_norm(const float* input, const float* weight, float eps, int width, float* output) {
    Floats squares = {};
    for_each_vector(width, [&](int at, int lanes) {
        const Floats x = load_first(input + at, lanes);
        squares = multiply_add(x, x, squares);
    });
    const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
    for_each_vector(width, [&](int at, int lanes) {
        const Floats x = load_first(input + at, lanes);
        store_first(output + at, lanes, x * scale * load_first(weight + at, lanes));
    });
}

void rotate_head(float* head, const float* cosines, const float* sines, int pairs) {
    for_each_vector(pairs, [&](int at, int lanes) {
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
        for_each_vector(smaller(kStretch, count - first), [&](int at, int lanes) {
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
        Floats sums = {};
        for_each_vector(smaller(kStretch, count - first), [&](int at, int lanes) {
            const Floats x = load_first(values + first + at, lanes, -kInfinity);
            const Floats weights = exponential((x - top) * scale);
            store_first(output + first + at, lanes, weights);
            sums += weights;
        });
        total += sum_lanes(sums);
    }
    return total;
}

}  // namespace
