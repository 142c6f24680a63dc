// float and double as value types. Built-in types have no argument-dependent lookup, so an engine
// includes this before any formula.
#pragma once

#include <cmath>
#include <concepts>

#include "math/common/inline.h"

namespace fusewise::math {

using std::abs;
using std::copysign;
using std::fma;

template <std::floating_point S>
FUSEWISE_INLINE S select(bool mask, S a, S b) {
  return mask ? a : b;
}

template <std::floating_point S>
FUSEWISE_INLINE S larger(S a, S b) {
  if (a == b) return std::signbit(a) ? b : a;
  return a > b || a != a ? a : b;
}

template <std::floating_point S>
FUSEWISE_INLINE S smaller(S a, S b) {
  return -larger(-a, -b);
}

template <std::floating_point S>
FUSEWISE_INLINE S clamp_min(S x, S bound) {
  return x < bound ? bound : x;
}

template <std::floating_point S>
FUSEWISE_INLINE S clamp_max(S x, S bound) {
  return x > bound ? bound : x;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
// One instruction each from Ampere on.
FUSEWISE_INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FUSEWISE_INLINE float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FUSEWISE_INLINE float clamp_min(float x, float bound) { return larger(x, bound); }
FUSEWISE_INLINE float clamp_max(float x, float bound) { return smaller(x, bound); }
#endif

}  // namespace fusewise::math
