// What every formula is written with.
//
// A formula is a template over a value type V (a float in a CUDA thread, a CPU vector, a double, or
// a whole tensor) and a maths library `m` (approximate.h, exact.h). Besides arithmetic and
// comparisons, V has:
//
//   V(c)                       the constant c in every lane
//   select(mask, a, b)         a where the comparison holds, else b
//   fma(a, b, c)               a b + c; nothing else is ever contracted, so all paths round alike
//   clamp_min, clamp_max(x, c)    clamps that keep a NaN in x
//   larger, smaller(a, b)      IEEE 754 maximum and minimum: either NaN wins, and -0 < +0
//   abs(x)
#pragma once

#include "math/common/inline.h"

namespace fusewise::math {

// How closely to approximate: enough for a 16-bit result, or for a float32 one.
struct Short {};
struct Full {};
// As Full, but an exponential is that of an argument which is off by a rounding or two. It serves
// 16-bit gradients, whose zeros Short would miss, and results that are quantised.
struct Medium : Full {};

// Stands in for infinity in a factor whose cofactor is already zero there, to give the limit 0.
constexpr double kHuge = 1e30;

// The logistic function p and its complement q = 1 - p, each without cancellation.
template <class V>
struct Logistic {
  V p;
  V q;
};

template <class V>
FUSEWISE_INLINE V clamp(V x, V low, V high) {
  return clamp_max(clamp_min(x, low), high);
}

// x^2 for a series in it. It is never subnormal, which would make a CPU a hundred times slower.
template <class V>
FUSEWISE_INLINE V series_square(V x) {
  return fma(x, x, V(0x1p-100));
}

template <class V, class... Higher>
FUSEWISE_INLINE V horner(V x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return V(constant);
  } else {
    return fma(horner(x, higher...), x, V(constant));
  }
}

}  // namespace fusewise::math
