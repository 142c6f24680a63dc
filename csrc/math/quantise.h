// The arithmetic of quantising, over float32 values.
#pragma once

#include "math/approximate.h"
#include "math/options.h"

namespace fusewise::math {

// The scale of a group whose largest magnitude is `amax`, and what to multiply the group by.
template <class V>
struct DynamicScale {
  V scale;
  V inverse;

  FUSEWISE_INLINE DynamicScale(V amax, DType dtype, const QuantOptions& options) {
    scale = at_least(amax, V(options.min_amax)) / V(largest_of(dtype));
    if (options.pow2_scale) {
      using Bits = decltype(to_bits(scale));
      const V rounded_up = from_bits((to_bits(scale) + Bits(0x7fffff)) & Bits(0x7f800000));
      scale = select(scale == scale, rounded_up, scale);
    }
    // Finite even for a subnormal scale, so that zeros stay zeros.
    inverse = at_most(V(1) / scale, V(0x1p127));
  }
};

// The int8 is the low byte. The bounds are whole, so clamping may come before rounding.
template <class V>
FUSEWISE_INLINE auto to_int8_bits(V x, const QuantOptions& options) {
  V bounded = select(x == x, clamp(x, V(options.qmin), V(options.qmax)), V(0));
  if (options.rounds_away) {
    const V nearest = (bounded + V(kRoundingShift)) - V(kRoundingShift);
    bounded =
        select(abs(bounded - nearest) == V(0.5), bounded + copysign(V(0.5), bounded), bounded);
  }
  return to_bits(bounded + V(kRoundingShift));
}

}  // namespace fusewise::math
