// The maths library of value types that bring their own elementary functions: double and tensors.
#pragma once

#include <cmath>

#include "math/common/common.h"

namespace fusewise::math {

// `Elementary` supplies sqrt, exp, expm1, log, log1p, sin, cos, tanh, erfc and sigmoid.
template <class V, class Elementary>
struct Exact : Elementary {
  static constexpr bool kFull = true;
  using Cheaper = Exact;

  static FUSEWISE_INLINE V reciprocal(V x) { return V(1) / x; }
  static FUSEWISE_INLINE V rsqrt(V x) { return V(1) / Elementary::sqrt(x); }
  static FUSEWISE_INLINE V exp_factor(V x) { return Elementary::exp(x); }
  static FUSEWISE_INLINE V expm1_nonpositive(V x) { return Elementary::expm1(x); }
  static FUSEWISE_INLINE V gaussian(V x) { return Elementary::exp(x * x * V(-0.5)); }

  static FUSEWISE_INLINE V normal_cdf(V x) {
    return V(0.5) * Elementary::erfc(x * V(-0.7071067811865476));
  }

  // Only ever used up to the threshold of 20, far from overflow.
  static FUSEWISE_INLINE V softplus(V x) {
    return Elementary::log1p(Elementary::exp(clamp_max(x, V(40))));
  }

  static FUSEWISE_INLINE Logistic<V> logistic(V x, V scale) {
    const V z = x * scale;
    return {Elementary::sigmoid(z), Elementary::sigmoid(-z)};
  }
};

// Out of line, since float64 is not tuned and these are large.
struct Libm {
  static FUSEWISE_OUTLINE double sqrt(double x) { return std::sqrt(x); }
  static FUSEWISE_OUTLINE double exp(double x) { return std::exp(x); }
  static FUSEWISE_OUTLINE double expm1(double x) { return std::expm1(x); }
  static FUSEWISE_OUTLINE double log(double x) { return std::log(x); }
  static FUSEWISE_OUTLINE double log1p(double x) { return std::log1p(x); }
  static FUSEWISE_OUTLINE double sin(double x) { return std::sin(x); }
  static FUSEWISE_OUTLINE double cos(double x) { return std::cos(x); }
  static FUSEWISE_OUTLINE double tanh(double x) { return std::tanh(x); }
  static FUSEWISE_OUTLINE double erfc(double x) { return std::erfc(x); }
  static FUSEWISE_OUTLINE double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
};

}  // namespace fusewise::math
