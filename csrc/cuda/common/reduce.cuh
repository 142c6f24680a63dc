// Reductions across the threads of a block, each in a fixed order.
#pragma once

#include "cuda/common/primitives.cuh"

#include "cuda/common/tile.cuh"

namespace fusewise::cuda {

constexpr unsigned kWholeWarp = 0xffffffff;

FUSEWISE_INLINE int lane_index() { return threadIdx.x % kWarp; }
FUSEWISE_INLINE int warp_index() { return threadIdx.x / kWarp; }

struct Plus {
  template <class S>
  FUSEWISE_INLINE S operator()(S a, S b) const {
    return a + b;
  }
};

struct Larger {
  FUSEWISE_INLINE float operator()(float a, float b) const { return math::larger(a, b); }
};

// Reduces each run of `lanes` threads, a power of two, and gives all of them the result. Neighbours
// combine first. The whole warp calls it.
template <class T, class Combine>
FUSEWISE_INLINE T warp_allreduce(T value, int lanes, Combine combine) {
  FUSEWISE_UNROLL(level, 5) {
    if (1 << level < lanes) value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1 << level));
  }
  return value;
}

// Reduces kCount values from each warp of the block, and gives every thread the results. `handed`
// is shared memory, free again after the next barrier.
template <int kCount, class T, class Combine>
FUSEWISE_INLINE void block_allreduce(T* values, T (*handed)[kWarp], Combine combine,
                                     T neutral = 0) {
  const unsigned lane = threadIdx.x % kWarp;
  FUSEWISE_UNROLL(i, kCount) {
    if (lane == 0) handed[i][threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();
  FUSEWISE_UNROLL(i, kCount) {
    values[i] =
        warp_allreduce(lane < blockDim.x / kWarp ? handed[i][lane] : neutral, kWarp, combine);
  }
}

// Lane l gets the warp's sum of value l % kCount, which is a power of two. Neighbours first swap
// half of their values, so that the sums share their shuffles.
template <int kCount>
FUSEWISE_INLINE float warp_reduce_scatter(const float* values, int distance = 1) {
  if constexpr (kCount == 1) {
    float sum = values[0];
    FUSEWISE_UNROLL(level, 5) {
      if (1 << level >= distance) sum += __shfl_xor_sync(kWholeWarp, sum, 1 << level);
    }
    return sum;
  } else {
    const bool is_odd = (lane_index() & distance) != 0;
    float kept[kCount / 2];
    FUSEWISE_UNROLL(i, kCount / 2) {
      const float even = values[2 * i], odd = values[2 * i + 1];
      kept[i] = (is_odd ? odd : even) + __shfl_xor_sync(kWholeWarp, is_odd ? even : odd, distance);
    }
    return warp_reduce_scatter<kCount / 2>(kept, 2 * distance);
  }
}

// The bits of warp_allreduce and then block_allreduce, in fewer instructions.
template <int kCount>
FUSEWISE_INLINE void block_sums(float* values, float (*handed)[kWarp]) {
  static_assert((kCount & (kCount - 1)) == 0);
  const int lane = lane_index();
  const float of_warp = warp_reduce_scatter<kCount>(values);
  if (lane < kCount) handed[lane][warp_index()] = of_warp;
  __syncthreads();
  FUSEWISE_UNROLL(i, kCount) values[i] = lane < blockDim.x / kWarp ? handed[i][lane] : 0;
  const float sum = warp_reduce_scatter<kCount>(values);
  FUSEWISE_UNROLL(i, kCount) values[i] = kCount == 1 ? sum : __shfl_sync(kWholeWarp, sum, i);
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
