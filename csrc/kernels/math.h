// Arithmetic that is the same on every instruction set.
#pragma once

#include "kernels/kernels.h"

namespace {

using namespace treadle;

constexpr int kPanelWidth = 2 * kLanes;
constexpr float kInfinity = __builtin_inff();
// Adding this rounds a small float to a whole number, which the low bits then hold.
constexpr float kRounder = 0x1.8p23f;

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls `body` with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
INLINE void with_constant(int count, Body body) {
    if (count == Most) return body(Count<Most>{});
    if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

// Lane i of the result is lane i ^ Distance of x.
template <int Distance, class Vector>
INLINE Vector swap_lanes(Vector x) {
    Vector swapped;
#ifdef __clang__
    UNROLL for (unsigned i = 0; i < sizeof x / 4; i++) swapped[i] = x[i ^ Distance];
#else
    decltype(x < x) order = {};
    UNROLL for (unsigned i = 0; i < sizeof x / 4; i++) order[i] = i ^ Distance;
    swapped = __builtin_shuffle(x, order);
#endif
    return swapped;
}

template <class Vector, int Distance = sizeof(Vector) / 8>
INLINE auto sum_lanes(Vector x) {
    if constexpr (Distance == 0) return x[0];
    else return sum_lanes<Vector, Distance / 2>(x + swap_lanes<Distance>(x));
}

template <class Vector, int Distance = sizeof(Vector) / 8>
INLINE auto largest_lane(Vector x) {
    if constexpr (Distance == 0) return x[0];
    else return largest_lane<Vector, Distance / 2>(larger(x, swap_lanes<Distance>(x)));
}

// Calls `body(offset, count)` for each vector of a row. Only the last count can be short.
template <class Body>
INLINE void for_each_vector(int width, Body body) {
    int offset = 0;
    for (; offset + kLanes <= width; offset += kLanes) body(offset, kLanes);
    if (offset < width) body(offset, width - offset);
}

// A sum in `kMaxLanes` lanes, which has one order, and so the same bits, at every vector width.
struct LaneSums {
    static constexpr int kVectors = kMaxLanes / kLanes;
    Floats vectors[kVectors];

    INLINE float total() {
        UNROLL for (int half = kVectors / 2; half > 0; half /= 2) {
            UNROLL for (int v = 0; v < half; v++) vectors[v] += vectors[v + half];
        }
        return sum_lanes(vectors[0]);
    }
};

// Sums over a row. `add(offset, count, sums)` returns `sums` plus the terms of one vector.
template <class Add>
INLINE float sum_row(int width, Add add) {
    LaneSums sums = {};
    int offset = 0;
    for (; offset + kMaxLanes <= width; offset += kMaxLanes) {
        UNROLL for (int v = 0; v < sums.kVectors; v++) {
            sums.vectors[v] = add(offset + v * kLanes, kLanes, sums.vectors[v]);
        }
    }
    UNROLL for (int v = 0; v < sums.kVectors; v++, offset += kLanes) {
        if (offset >= width) break;
        sums.vectors[v] = add(offset, smaller(kLanes, width - offset), sums.vectors[v]);
    }
    return sums.total();
}

INLINE Floats load_first(const float* source, int count, float rest = 0) {
    if (count == kLanes) return load(source);
    Floats x = splat(rest);
    std::memcpy(&x, source, count * sizeof(float));
    return x;
}

INLINE void store_first(float* target, int count, Floats x) {
    if (count == kLanes) return store(target, x);
    std::memcpy(target, &x, count * sizeof(float));
}

// sums[row][v] += scalar(row) * vector(v). Only the shorter side is held in registers.
template <int Rows, int Vectors, class Scalar, class Vector>
INLINE void add_outer_product(Floats (&sums)[Rows][Vectors], Scalar scalar, Vector vector) {
    if constexpr (Vectors <= Rows) {
        Floats held[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) held[v] = vector(v);
        UNROLL for (int row = 0; row < Rows; row++) {
            const Floats x = splat(scalar(row));
            UNROLL for (int v = 0; v < Vectors; v++) {
                sums[row][v] = multiply_add(held[v], x, sums[row][v]);
            }
        }
    } else {
        Floats held[Rows];
        UNROLL for (int row = 0; row < Rows; row++) held[row] = splat(scalar(row));
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Floats x = vector(v);
            UNROLL for (int row = 0; row < Rows; row++) {
                sums[row][v] = multiply_add(x, held[row], sums[row][v]);
            }
        }
    }
}

// e^x to about 2 units in the last place. Tiny results are 0, which keeps slow denormals out.
INLINE Floats exponential(Floats x) {
    const Floats bounded = smaller(splat(88.f), x);
    const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
    const Floats power = shifted - kRounder;
    Floats rest = multiply_add(power, splat(-0.693145752f), bounded);
    rest = multiply_add(power, splat(-1.42860677e-6f), rest);
    Floats series = splat(1.f / 720);
    constexpr float kTerms[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
    UNROLL for (float term : kTerms) series = multiply_add(series, rest, splat(term));
    const Floats result = series * Floats((Words(shifted) + 127) << 23);
    return x < -60.f ? Floats{} : result;
}

// `factor` times 2^x, for x below 128, and 0 for x below -80. A series of degree 6 is as good as
// fp32 and exact at 0; degree 3 is off by up to 8e-5.
template <int Degree = 6>
INLINE Floats power_of_two(Floats x, float factor = 1) {
    static_assert(Degree == 3 || Degree == 6);
    constexpr float kShort[7] = {0.99992807f, 0.69326099f, 0.24261112f, 0.05517167f};
    constexpr float kLong[7] = {1,           0.69314718f,  0.24022651f, 0.05550411f,
                                9.618129e-3f, 1.333356e-3f, 1.540353e-4f};
    const auto term = [&](int i) { return splat((Degree == 3 ? kShort[i] : kLong[i]) * factor); };
    const Floats shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
    Floats series = term(Degree);
    UNROLL for (int i = Degree - 1; i >= 0; i--) series = multiply_add(series, rest, term(i));
    return x < -80.f ? Floats{} : series * Floats(Words(shifted) << 23);
}

// x times the normal distribution's share below x, to 1e-6. The series is the logarithm of its tail.
INLINE Floats gelu(Floats x) {
    constexpr float kTerms[] = {7.1943993e-3f, -5.2131702e-2f, -0.45962004f, -1.1509823f, -1.0000051f};
    const Floats size = larger(x, -x);
    Floats series = splat(-4.8763129e-4f);
    UNROLL for (float term : kTerms) series = multiply_add(series, size, splat(term));
    return multiply_add(-size, power_of_two(series), larger(Floats{}, x));
}

INLINE Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case Activation::silu: return x / (1.f + exponential(-x));
        case Activation::gelu_tanh:  // 1 + tanh(y) is 2 sigmoid(2 y)
            return x / (1.f + exponential(x * (-1.59576912f - 0.0713548163f * x * x)));
        case Activation::sigmoid: return 1.f / (1.f + exponential(-x));
        case Activation::gelu: return gelu(x);
        case Activation::tanh: return 2.f / (1.f + exponential(-2.f * x)) - 1.f;
        case Activation::relu: return larger(Floats{}, x);
        default: return x;
    }
}

INLINE Floats activate_gated(Floats gates, Floats values, Activation activation) {
    if (activation != Activation::clamped_swiglu) return activate(gates, activation) * values;
    const Floats limit = splat(7.f), gate = smaller(limit, gates);
    return gate / (1.f + exponential(gate * -1.702f)) * (larger(-limit, smaller(limit, values)) + 1.f);
}

}  // namespace
