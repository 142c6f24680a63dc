// The quantising kernels: one for given scales and for groups, and one for whole rows.
#pragma once

#include "cuda/quantise/quant_stages.cuh"

namespace fusewise::cuda {

constexpr int most_row_threads(int inputs, int variant) {
  const auto [storage, width, paired] = kVariants[variant];
  return tuning::most_quant_row_threads(width, is_fixed(storage), inputs);
}

// A flat grid of teams, each with a few chunks of one row. A chunk is a group.
template <int kInputs, int kVariant, bool kFastPath>
__global__ void __launch_bounds__(tuning::kQuantThreads)
    group_kernel(const __grid_constant__ QuantArguments<kInputs> args) {
  using Thread = QuantStages<kInputs, kVariant, kFastPath>;
  const int lane = threadIdx.x & (args.lanes - 1);
  const int lane_bits = __ffs(args.lanes) - 1;
  const uint32_t team =
      blockIdx.x * (tuning::kQuantThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  const uint32_t row = divide(team, args.fragments);
  const bool live = row < args.walk.map.offset_calc.count;
  const auto first_group =
      typename Thread::Fragment::Column(team - row * args.fragments.value) * Thread::kShares;
  const typename Thread::Fragment fragment(args.walk, first_group * kShare << lane_bits, lane,
                                           args.lanes, args.lanes);
  const Thread thread(args, row);
  const DType dtype = thread.operand(Thread::kOutputOperand).dtype;

  wait_for_inputs(args.walk.map, args);
  if (!kFastPath && live && args.rows_ahead < args.walk.map.offset_calc.count - row) {
    thread.prefetch_inputs(fragment, args.rows_ahead);
  }
  typename Thread::Epilogue epilogue;
  thread.request(fragment, epilogue);
  typename Thread::S z[1][Thread::kCount];
  thread.evaluate(fragment, z);
  if (!args.finds_scales) {
    if (live) thread.store_with_scale(fragment, epilogue, z[0]);
    return;
  }
  float q[Thread::kCount];
  FUSEWISE_UNROLL(s, Thread::kShares) {
    const float amax =
        warp_allreduce(Thread::largest_magnitude(fragment, z[0], s), args.lanes, Larger{});
    const math::DynamicScale<float> found(amax, dtype, args.options);
    if (live && lane == 0 && fragment.inside(s * Thread::Fragment::kPacksInShare)) {
      thread.scale(first_group + s) = found.scale;
    }
    FUSEWISE_UNROLL(i, kShare) q[s * kShare + i] = float(z[0][s * kShare + i]) * found.inverse;
  }
  if (live) thread.store_bytes(fragment, q);
}

// A block for each row, which waits in shared memory for its scale. One too long for that is
// computed twice.
template <int kInputs, int kVariant, bool kFastPath>
__global__ void __launch_bounds__(most_row_threads(kInputs, kVariant))
    whole_row_kernel(const __grid_constant__ QuantArguments<kInputs> args) {
  using Thread = QuantStages<kInputs, kVariant, kFastPath>;
  using Column = typename Thread::Fragment::Column;
  constexpr int kQuads = Thread::kCount / 4;
  extern __shared__ float4 kept[];
  __shared__ float handed[kWarp];
  const Thread thread(args, blockIdx.x);
  const auto width = Column(args.walk.width);
  const int step = blockDim.x * Thread::kCount;
  const bool keeps_row = kFastPath || args.keeps_row;
  const auto fragment_at = [&](Column first) {
    return typename Thread::Fragment(args.walk, first, threadIdx.x, blockDim.x, kWarp);
  };

  wait_for_inputs(args.walk.map, args);
  float amax = 0;
  float inverse = 0;
  // One loop for both passes, so that the formulas are compiled once.
#pragma unroll(kFastPath ? 2 : 1)
  for (int pass = 0; pass < 2; ++pass) {
    float4* place = kept + threadIdx.x;
#pragma unroll 1
    for (Column first = 0; first < width; first += step, place += step / 4) {
      const auto fragment = fragment_at(first);
      typename Thread::S z[1][Thread::kCount];
      float q[Thread::kCount];
      if (pass == 0 || !keeps_row) {
        if (!kFastPath && first + step < width) thread.prefetch_inputs(fragment_at(first + step));
        thread.evaluate(fragment, z);
        FUSEWISE_UNROLL(i, Thread::kCount) q[i] = float(z[0][i]);
      } else {
        FUSEWISE_UNROLL(j, kQuads) {
          const float4 four = place[j * blockDim.x];
          memcpy(q + 4 * j, &four, sizeof(four));
        }
      }
      if (pass == 1) {
        FUSEWISE_UNROLL(i, Thread::kCount) q[i] *= inverse;
        thread.store_bytes(fragment, q);
        continue;
      }
      FUSEWISE_UNROLL(s, Thread::kShares) {
        amax = math::larger(amax, Thread::largest_magnitude(fragment, z[0], s));
      }
      if (!keeps_row) continue;
      FUSEWISE_UNROLL(j, kQuads) {
        place[j * blockDim.x] = {q[4 * j], q[4 * j + 1], q[4 * j + 2], q[4 * j + 3]};
      }
    }
    if (pass == 1) break;
    amax = warp_allreduce(amax, kWarp, Larger{});
    block_allreduce<1>(&amax, &handed, Larger{});
    const math::DynamicScale<float> found(amax, thread.operand(Thread::kOutputOperand).dtype,
                                          args.options);
    if (threadIdx.x == 0) thread.scale(0) = found.scale;
    inverse = found.inverse;
  }
}

}  // namespace fusewise::cuda
