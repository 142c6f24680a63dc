// The store stage for a row that one block has made, as 16-bit elements in words of two.
//
//   RowMaximum<kType> maximum;
//   maximum.add<8>(words);                              // For each pack.
//   const auto found = maximum.scale();                 // The whole block calls it.
//   store_e4m3<kType, 8>(to, words, found.inverse);     // For each pack.
#pragma once

#include "cuda/common/precision.cuh"

#include <cuda_fp8.h>

#include "cuda/common/reduce.cuh"
#include "math/quantise/quantise.h"

namespace fusewise::cuda {

// Four values, with the first in the lowest byte.
FUSEWISE_INLINE uint32_t pack_e4m3(const float* q) {
  const auto pair = [](float low, float high) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  };
  return __byte_perm(pair(q[0], q[1]), pair(q[2], q[3]), 0x5410);
}

template <DType kType, int kCount>
FUSEWISE_INLINE void store_e4m3(char* to, const uint32_t* words, float inverse) {
  float q[kCount];
  FUSEWISE_UNROLL(i, kCount) q[i] = element<kType>(words, i) * inverse;
  uint32_t bytes[kCount / 4];
  FUSEWISE_UNROLL(w, kCount / 4) bytes[w] = pack_e4m3(q + 4 * w);
  store_words<kCount>(to, bytes);
}

template <DType kType>
class RowMaximum {
 public:
  // Without their signs, floats are in the order of their bits, and NaN is the largest.
  template <int kCount>
  FUSEWISE_INLINE void add(const uint32_t* words) {
    FUSEWISE_UNROLL(w, kCount / 2) pair_ = __vmaxu2(pair_, words[w] & 0x7fff7fff);
  }

  FUSEWISE_INLINE math::DynamicScale<float> scale() const {
    __shared__ float handed[kWarp];
    float amax = math::larger(element<kType>(&pair_, 0), element<kType>(&pair_, 1));
    amax = warp_allreduce(amax, kWarp, Larger{});
    block_allreduce<1>(&amax, &handed, Larger{});
    return {amax, DType::E4M3, QuantOptions{.min_amax = float(kLeastAmax)}};
  }

 private:
  uint32_t pair_ = 0;
};

}  // namespace fusewise::cuda
