// float as the value type of math/approximate.h. Include it before any formula.
#pragma once

#include <cstdint>

#include "math/scalar.h"

#include "math/common.h"

namespace fusewise::math {

template <class Precision>
FUSEWISE_INLINE float fast_exp2(float x, Precision) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Precision>
FUSEWISE_INLINE float fast_reciprocal(float x, Precision) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FUSEWISE_INLINE float square_root(float x, Full) { return __fsqrt_rn(x); }

FUSEWISE_INLINE float square_root(float x, Short) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FUSEWISE_INLINE float at_most_number(float x, float bound) { return fminf(x, bound); }
FUSEWISE_INLINE uint32_t to_bits(float x) { return __float_as_uint(x); }
FUSEWISE_INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
FUSEWISE_INLINE float to_float(uint32_t bits) { return float(int32_t(bits)); }

template <int kCount>
FUSEWISE_INLINE uint32_t shift_left(uint32_t bits) {
  return bits << kCount;
}

template <int kCount>
FUSEWISE_INLINE uint32_t shift_right(uint32_t bits) {
  return uint32_t(int32_t(bits) >> kCount);
}

template <class Fallback>
FUSEWISE_INLINE float patch_large(float result, float x, float limit, Fallback) {
  return __builtin_expect(fabsf(x) > limit, 0) ? Fallback::at(x) : result;
}

}  // namespace fusewise::math
