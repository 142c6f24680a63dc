// The arithmetic of quantising, over float32 values.
#pragma once

#include "math/common/approximate.h"
#include "math/common/options.h"

namespace fusewise::math {

// The scale of a group whose largest magnitude is `amax`, and what to multiply the group by.
template <class V>
struct DynamicScale {
  V scale;
  V inverse;

  FUSEWISE_INLINE DynamicScale(V amax, DType dtype, const QuantOptions& options) {
    scale = clamp_min(amax, V(options.min_amax)) / V(largest_of(dtype));
    if (options.pow2_scale) {
      using Bits = decltype(to_bits(scale));
      const V rounded_up = from_bits((to_bits(scale) + Bits(0x7fffff)) & Bits(0x7f800000));
      scale = select(scale == scale, rounded_up, scale);
    }
    inverse = V(1) / scale;
  }
};

// The inverse of a given scale below this might overflow, so it and the values are scaled up first.
constexpr float kTinyScale = 0x1p-120F;
constexpr float kTinyScaleFactor = 0x1p24F;

// After this, rounding to even rounds ties away from zero. For |x| < 2^22.
template <class V>
FUSEWISE_INLINE V ties_moved_away(V x) {
  const V nearest = (x + V(kRoundingShift)) - V(kRoundingShift);
  return select(abs(x - nearest) == V(0.5), x + copysign(V(0.5), x), x);
}

}  // namespace fusewise::math
