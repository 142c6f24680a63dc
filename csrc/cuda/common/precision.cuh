// What follows from a kernel's storage: the type it computes in, and its maths library.
#pragma once

#include "cuda/common/primitives.cuh"

#include "cuda/common/tile.cuh"
#include "math/approximate.h"
#include "math/exact.h"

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
