// The unary functions. Each is a struct over a maths library M and a value type V:
//
//   value(x, k)        f(x), where k is the op's one parameter (a slope, a beta), if it has one
//   gradient(x, k, g)  g f'(x), with PyTorch's choices at kinks and for NaN
//
// Optional flags only save work: kGradientIgnoresInput; kGradientIsZero; kNeverRounds, which says
// that the value is exact in the dtype of x; and kHasMedium, which says that Medium precision
// (common.h) makes it cheaper. table.h turns a struct into an op.
#pragma once

#include "math/common/common.h"

namespace fusewise::math {

template <class M, class V>
struct Identity {
  static constexpr bool kGradientIgnoresInput = true;
  static FUSEWISE_INLINE V value(V x, V) { return x; }
  static FUSEWISE_INLINE V gradient(V, V, V g) { return g; }
};

template <class M, class V>
struct Neg {
  static constexpr bool kNeverRounds = true;
  static constexpr bool kGradientIgnoresInput = true;
  static FUSEWISE_INLINE V value(V x, V) { return -x; }
  static FUSEWISE_INLINE V gradient(V, V, V g) { return -g; }
};

template <class M, class V>
struct Step {
  static constexpr bool kNeverRounds = true;
  static constexpr bool kGradientIgnoresInput = true;
  static constexpr bool kGradientIsZero = true;
  static FUSEWISE_INLINE V value(V x, V) { return select(x > V(0), V(1), V(0)); }
  static FUSEWISE_INLINE V gradient(V, V, V) { return V(0); }
};

template <class M, class V>
struct Sign : Step<M, V> {
  static FUSEWISE_INLINE V value(V x, V k) {
    return select(x < V(0), V(-1), Step<M, V>::value(x, k));
  }
};

template <class M, class V>
struct Abs {
  static constexpr bool kNeverRounds = true;
  static FUSEWISE_INLINE V value(V x, V) { return abs(x); }
  static FUSEWISE_INLINE V gradient(V x, V k, V g) { return g * Sign<M, V>::value(x, k); }
};

template <class M, class V>
struct Square {
  static FUSEWISE_INLINE V value(V x, V) { return x * x; }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return g * (x + x); }
};

template <class M, class V>
struct Sqrt {
  static FUSEWISE_INLINE V value(V x, V) { return M::sqrt(x); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return g / (V(2) * M::sqrt(x)); }
};

template <class M, class V>
struct Exp {
  static FUSEWISE_INLINE V value(V x, V) { return M::exp(x); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return g * M::exp(x); }
};

template <class M, class V>
struct Log {
  static FUSEWISE_INLINE V value(V x, V) { return M::log(x); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return g / x; }
};

template <class M, class V>
struct Sin {
  static FUSEWISE_INLINE V value(V x, V) { return M::sin(x); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return g * M::cos(x); }
};

template <class M, class V>
struct Cos {
  static FUSEWISE_INLINE V value(V x, V) { return M::cos(x); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return g * -M::sin(x); }
};

template <class M, class V>
struct Tanh {
  static constexpr bool kHasMedium = true;
  static FUSEWISE_INLINE V value(V x, V) { return M::tanh(x); }
  // 1 - tanh^2 would cancel.
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    const auto [p, q] = M::logistic(x, V(2));
    return g * (V(4) * p * q);
  }
};

template <class M, class V>
struct Sigmoid {
  static constexpr bool kHasMedium = true;
  static FUSEWISE_INLINE V value(V x, V) { return M::logistic(x, V(1)).p; }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    const auto [p, q] = M::logistic(x, V(1));
    return g * (p * q);
  }
};

template <class M, class V>
struct Relu {
  static constexpr bool kNeverRounds = true;
  static FUSEWISE_INLINE V value(V x, V) { return clamp_min(x, V(0)); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return select(x <= V(0), V(0), g); }
};

template <class M, class V>
struct Relu2 {
  static FUSEWISE_INLINE V value(V x, V k) { return Square<M, V>::value(clamp_min(x, V(0)), k); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) { return select(x <= V(0), V(0), g * (x + x)); }
};

template <class M, class V>
struct Relu6 {
  static constexpr bool kNeverRounds = true;
  static FUSEWISE_INLINE V value(V x, V) { return clamp(x, V(0), V(6)); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    return select(x > V(0), select(x < V(6), g, V(0)), V(0));
  }
};

template <class M, class V>
struct LeakyRelu {
  static FUSEWISE_INLINE V value(V x, V slope) {
    // With no slope the limit at -infinity is 0.
    const V lowest = select(slope == V(0), V(-kHuge), V(-__builtin_huge_val()));
    return select(x > V(0), x, clamp_min(x, lowest) * slope);
  }
  static FUSEWISE_INLINE V gradient(V x, V slope, V g) { return select(x > V(0), g, g * slope); }
};

template <class M, class V>
struct Elu {
  static constexpr bool kHasMedium = true;
  static FUSEWISE_INLINE V value(V x, V alpha) {
    return select(x > V(0), x, alpha * M::expm1_nonpositive(negative_part(x)));
  }
  static FUSEWISE_INLINE V gradient(V x, V alpha, V g) {
    return select(x > V(0), g, g * (alpha * M::exp_factor(negative_part(x))));
  }
  // Keeps the branch not taken finite, for the second derivative.
  static FUSEWISE_INLINE V negative_part(V x) { return select(x > V(0), V(0), x); }
};

template <class M, class V>
struct Hardsigmoid {
  static FUSEWISE_INLINE V value(V x, V) { return clamp(x + V(3), V(0), V(6)) * V(1.0 / 6); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    return select(abs(x) < V(3), g * V(1.0 / 6), V(0));
  }
};

template <class M, class V>
struct Hardswish {
  static FUSEWISE_INLINE V value(V x, V k) {
    return clamp_min(x, V(-3)) * Hardsigmoid<M, V>::value(x, k);
  }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    return select(x <= V(-3), V(0), select(x >= V(3), g, g * ((x + V(1.5)) * V(1.0 / 3))));
  }
};

template <class M, class V>
struct Softplus {
  static constexpr bool kHasMedium = true;
  static constexpr double kThreshold = 20;  // PyTorch's: the identity from here on.
  static FUSEWISE_INLINE V value(V x, V) { return select(x > V(kThreshold), x, M::softplus(x)); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    return select(x > V(kThreshold), g, g * M::logistic(x, V(1)).p);
  }
};

// x sigmoid(beta x): silu and quick_gelu too.
template <class M, class V>
struct Swish {
  static constexpr bool kHasMedium = true;
  static FUSEWISE_INLINE V value(V x, V beta) {
    return clamp_min(x, V(-kHuge)) * M::logistic(x, beta).p;
  }
  static FUSEWISE_INLINE V gradient(V x, V beta, V g) {
    const auto [p, q] = M::logistic(x, beta);
    return g * (p * fma(clamp(x * beta, V(-kHuge), V(kHuge)), q, V(1)));
  }
};

template <class M, class V>
struct Gelu {
  static constexpr bool kHasMedium = true;
  static FUSEWISE_INLINE V value(V x, V) { return clamp_min(x, V(-kHuge)) * M::normal_cdf(x); }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    const V finite = clamp(x, V(-kHuge), V(kHuge));
    return g * fma(finite * V(0.3989422804014327), M::gaussian(x), M::normal_cdf(x));
  }
};

// x sigmoid(2u), since 1 + tanh(u) cancels; u = sqrt(2 / pi) (x + 0.044715 x^3).
template <class M, class V>
struct GeluTanh {
  static constexpr bool kHasMedium = true;
  static constexpr double kLinear = 1.5957691216057308;
  static constexpr double kCubic = 0.044715;
  static constexpr double kSaturated = 100;  // The gate is exactly 0 or 1 here, even in float64.

  static FUSEWISE_INLINE Logistic<V> gate(V x) {
    return M::logistic(x * fma(series_square(x), V(kCubic), V(1)), V(kLinear));
  }
  static FUSEWISE_INLINE V value(V x, V) {
    const V bounded = clamp_min(x, V(-kSaturated));
    return bounded * gate(bounded).p;
  }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    const V below = clamp_min(x, V(-kSaturated));
    const auto [p, q] = gate(below);
    const V bounded = clamp_max(below, V(kSaturated));
    const V slope = fma(series_square(bounded), V(3 * kCubic * kLinear), V(kLinear));
    return g * (p * fma(bounded * slope, q, V(1)));
  }
};

// tanh(softplus(x)) = n / (n + 2), where n = e (e + 2) and e = exp(x).
template <class M, class V>
struct Mish {
  static constexpr bool kHasMedium = true;
  static constexpr double kSaturated = 40;  // The gate is 1 even in float64, and n still finite.

  struct Gate {
    V value;
    V slope;
  };
  static FUSEWISE_INLINE Gate gate(V x) {
    const V e = M::exp_factor(clamp_max(x, V(kSaturated)));
    const V n = fma(e, e, e + e);
    const V r = M::reciprocal(n + V(2));
    return {select(x > V(kSaturated / 2), V(1), n * r), V(4) * (e * r) * fma(e, r, r)};
  }
  static FUSEWISE_INLINE V value(V x, V) { return clamp_min(x, V(-kHuge)) * gate(x).value; }
  static FUSEWISE_INLINE V gradient(V x, V, V g) {
    const auto [value, slope] = gate(x);
    return g * fma(clamp(x, V(-kHuge), V(kSaturated)), slope, value);
  }
};

}  // namespace fusewise::math
