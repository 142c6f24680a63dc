// Activations in the order of operations that eager PyTorch has, for gates with `round_steps`.
//
// Rounded to 16 bits, the forms of activations.h differ from eager's at a few inputs that lie
// beside a tie, and the gate's product can double that ulp. In the negative tail these forms
// cancel, as eager's do.
#pragma once

#include "math/elementwise/activations.h"

namespace fusewise::math {

// The functions that eager's kernels call. A device that has the very same ones specialises this.
template <class M>
struct EagerMath : M {
  template <class V>
  static FUSEWISE_INLINE V twice_normal_cdf(V x) {
    return V(2) * M::normal_cdf(x);
  }
};

template <template <class, class> class Activation>
struct EagerForm {};

template <>
struct EagerForm<Swish> {
  static constexpr bool kExists = true;
  template <class M, class V>
  static FUSEWISE_INLINE V value(V x, V beta) {
    return clamp_min(x, V(-kHuge)) / (V(1) + EagerMath<M>::exp(-(x * beta)));
  }
};

template <>
struct EagerForm<Gelu> {
  static constexpr bool kExists = true;
  template <class M, class V>
  static FUSEWISE_INLINE V value(V x, V) {
    return clamp_min(x, V(-kHuge)) * V(0.5) * EagerMath<M>::twice_normal_cdf(x);
  }
};

template <>
struct EagerForm<GeluTanh> {
  static constexpr bool kExists = true;
  template <class M, class V>
  static FUSEWISE_INLINE V value(V x, V) {
    using Accurate = GeluTanh<M, V>;
    const V u = V(Accurate::kLinear / 2) * fma(V(Accurate::kCubic), series_square(x) * x, x);
    return clamp_min(x, V(-kHuge)) * V(0.5) * (V(1) + EagerMath<M>::tanh(u));
  }
};

}  // namespace fusewise::math
