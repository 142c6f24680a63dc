// What follows from a kernel's storage: the type it computes in, and its maths library.
#pragma once

#include "cuda/common/primitives.cuh"

#include "cuda/common/tile.cuh"
#include "math/common/approximate.h"
#include "math/common/exact.h"
#include "math/elementwise/eager_forms.h"

namespace fusewise::math {

template <>
struct EagerMath<Approximate<float, Full>> {
  static FUSEWISE_INLINE float exp(float x) { return expf(x); }
  static FUSEWISE_INLINE float tanh(float x) { return tanhf(x); }
  static FUSEWISE_INLINE float twice_normal_cdf(float x) { return 1 + erff(x * float(M_SQRT1_2)); }
};

}  // namespace fusewise::math

namespace fusewise::cuda {

template <Storage kStorage>
using FullMath = std::conditional_t<kStorage == Storage::Any64, math::Exact<double, math::Libm>,
                                    math::Approximate<float, math::Full>>;

// The host passes numbers in both precisions, because a kernel would be slow to convert them.
template <Storage kStorage, class Narrow, class Wide>
FUSEWISE_INLINE const auto& in_precision(const Narrow& narrow, const Wide& wide) {
  if constexpr (kStorage == Storage::Any64) {
    return wide;
  } else {
    return narrow;
  }
}

}  // namespace fusewise::cuda
