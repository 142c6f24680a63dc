// The step between GroupNorm's passes. A block takes one group of one sample.
#include "cuda/common/precision.cuh"

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/engine.h"
#include "engine/group_steps.h"

namespace fusewise::cuda {
namespace {

struct BlockTeam {
  int first = threadIdx.x;
  int step = blockDim.x;
  int turn = 0;

  FUSEWISE_INLINE double sum(double x) {
    __shared__ double handed[2][1][kWarp];
    x = warp_allreduce(x, kWarp, Plus{});
    block_allreduce<1>(&x, handed[turn ^= 1], Plus{});
    return x;
  }

  static FUSEWISE_INLINE double load(const char* from, DType dtype) {
    return load_one<Storage::Any64>(from, dtype);
  }
};

template <class S>
__global__ void __launch_bounds__(tuning::kMostGroupThreads)
    group_kernel(const __grid_constant__ GroupPlan plan) {
  wait_for_inputs(/*launch_dependents=*/false);
  GroupSteps<S, BlockTeam>(plan, blockIdx.x, {}).run();
}

}  // namespace

void launch_groups(const GroupPlan& plan, Stream stream) {
  const int64_t parts = plan.channels / plan.groups * plan.slices;
  const int threads = std::max(kWarp, power_of_two_covering(parts, tuning::kMostGroupThreads));
  const auto kernel =
      plan.precision == Precision::Double ? group_kernel<double> : group_kernel<float>;
  launch(reinterpret_cast<const void*>(kernel), Grid{plan.samples * plan.groups, 1, threads}, &plan,
         stream);
}

}  // namespace fusewise::cuda
