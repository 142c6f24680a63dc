// float as the value type of math/common/approximate.h. Include it before any formula.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "math/common/scalar.h"

#include "math/common/common.h"
#include "math/common/dtype.h"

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

// One step of Newton's method. Its correction is NaN at infinity, and fminf then drops it.
template <>
FUSEWISE_INLINE float fast_reciprocal(float x, Full) {
  const float r = fast_reciprocal(x, Medium{});
  return fma(r, fminf(fma(-x, r, 1.0F), 1.0F), r);
}

FUSEWISE_INLINE float square_root(float x, Full) { return __fsqrt_rn(x); }

FUSEWISE_INLINE float square_root(float x, Short) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FUSEWISE_INLINE float reciprocal_root(float x) { return rsqrtf(x); }
FUSEWISE_INLINE float min_number(float x, float bound) { return fminf(x, bound); }
FUSEWISE_INLINE uint32_t to_bits(float x) { return __float_as_uint(x); }
FUSEWISE_INLINE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
FUSEWISE_INLINE float to_float(uint32_t bits) { return float(int32_t(bits)); }

FUSEWISE_INLINE float round_to(float x, DType dtype) {
  // The paired conversion is the fast one, and its upper half needs no shift.
  if (dtype == DType::BFloat16) return __high2float(__floats2bfloat162_rn(0, x));
  return dtype == DType::Float16 ? __high2float(__floats2half2_rn(0, x)) : x;
}

FUSEWISE_INLINE double round_to(double x, DType dtype) {
  return dtype == DType::Float64 ? x : round_to(float(x), dtype);
}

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
