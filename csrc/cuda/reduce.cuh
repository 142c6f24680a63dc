// Reductions across the threads of a block, each in a fixed order.
#pragma once

#include "cuda/tile.cuh"

namespace fusewise::cuda {

constexpr unsigned kWholeWarp = 0xffffffff;

struct Plus {
  template <class S>
  FUSEWISE_INLINE S operator()(S a, S b) const {
    return a + b;
  }
};

// Over each run of `lanes` threads, a power of two; all of them get the result. Neighbours combine
// first. The whole warp calls it.
template <class T, class Combine>
FUSEWISE_INLINE T across_lanes(T value, int lanes, Combine combine) {
  FUSEWISE_UNROLL(level, 5) {
    if (1 << level < lanes) value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1 << level));
  }
  return value;
}

// Over one value from each warp of the block, for which 0 is neutral; every thread gets the result.
// `handed` has a place for each warp, and is free again after the next barrier.
template <class T, class Combine>
FUSEWISE_INLINE T across_warps(T value, T* handed, Combine combine) {
  const unsigned lane = threadIdx.x % kWarp;
  if (lane == 0) handed[threadIdx.x / kWarp] = value;
  __syncthreads();
  return across_lanes(lane < blockDim.x / kWarp ? handed[lane] : T(0), kWarp, combine);
}

// Adds up `values` over `lanes` threads that lie `spacing` apart, in a fixed order, into lane 0.
template <int kThreads, int kWidth, class S>
FUSEWISE_INLINE void sum_lanes(S (&values)[kWidth], int lane, int lanes, int spacing) {
  __shared__ S handed[kWidth][kThreads];
#pragma unroll 1
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) {
      FUSEWISE_UNROLL(i, kWidth) handed[i][threadIdx.x] = values[i];
    }
    __syncthreads();
    if (lane < half) {
      FUSEWISE_UNROLL(i, kWidth) values[i] += handed[i][threadIdx.x + half * spacing];
    }
  }
  __syncthreads();
}

}  // namespace fusewise::cuda
