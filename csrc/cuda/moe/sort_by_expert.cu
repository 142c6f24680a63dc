// A stable counting sort in one launch. A block takes one expert: it counts the pairs that come
// before its own, and then places its own in their order. The indices are read from cache.
#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/engine.h"

namespace fusewise::cuda {
namespace {

__global__ void __launch_bounds__(tuning::kSortThreads)
    sort_by_expert_kernel(const __grid_constant__ ExpertSortPlan plan) {
  const int64_t expert = blockIdx.x;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  // Each warp takes one run of the pairs.
  const int64_t run = (plan.count + blockDim.x - 1) / blockDim.x * kWarp;
  const int64_t begin = warp * run;
  const auto key_at = [&](int64_t pair) {
    if (pair >= plan.count) return INT64_MAX;
    return uint64_t(plan.indices[pair]) < uint64_t(plan.experts) ? plan.indices[pair]
                                                                 : plan.experts;
  };

  wait_for_inputs(false);
  int counts[2] = {};  // Of the earlier experts' pairs, and of this one's.
#pragma unroll 8
  for (int64_t pair = begin + lane; pair < begin + run; pair += kWarp) {
    const int64_t key = key_at(pair);
    counts[0] += int(key < expert), counts[1] += int(key == expert);
  }
  FUSEWISE_UNROLL(i, 2) counts[i] = warp_allreduce(counts[i], kWarp, Plus{});
  __shared__ int handed[2][kWarp];
  block_allreduce<2>(counts, handed, Plus{});
  if (threadIdx.x == 0 && expert < plan.experts) plan.ends[expert] = counts[0] + counts[1];

  int next =
      counts[0] + warp_allreduce(lane < min(warp, warps) ? handed[1][lane] : 0, kWarp, Plus{});
  const int end = next + handed[1][warp];
  for (int64_t first = begin + lane; next < end; first += tuning::kSortLoads * kWarp) {
    bool own[tuning::kSortLoads];
    FUSEWISE_UNROLL(u, tuning::kSortLoads) {
      own[u] = first + u * kWarp < begin + run && key_at(first + u * kWarp) == expert;
    }
    FUSEWISE_UNROLL(u, tuning::kSortLoads) {
      const unsigned owners = __ballot_sync(kWholeWarp, own[u]);
      const int place = next + __popc(owners & ((1U << lane) - 1));
      next += __popc(owners);
      if (!own[u]) continue;
      const auto pair = uint32_t(first + u * kWarp);
      plan.places[pair] = expert < plan.experts ? place : -1;
      plan.pairs[place] = pair;
      plan.tokens[place] = pair / uint32_t(plan.per_token);
    }
  }
}

}  // namespace

void launch_sort_by_expert(const ExpertSortPlan& plan, Stream stream) {
  const int threads =
      kWarp * power_of_two_covering(ceil_div(plan.count, kWarp), tuning::kSortThreads / kWarp);
  launch(reinterpret_cast<const void*>(sort_by_expert_kernel), {plan.experts + 1, 1, threads},
         &plan, stream);
}

}  // namespace fusewise::cuda
