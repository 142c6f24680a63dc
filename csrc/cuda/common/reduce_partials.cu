// The second pass of a sum: adds up the slices.
#include <algorithm>

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/engine.h"

namespace fusewise::cuda {
namespace {

struct ReducePartialsArguments {
  PartialSums total[kMostSums];
  int columns;  // Of a block; its other threads share the slices.
  bool launch_dependents;
};

template <class Partial>
__global__ void __launch_bounds__(tuning::kReducePartialsThreads)
    reduce_partials_kernel(const __grid_constant__ ReducePartialsArguments args) {
  const PartialSums& total = args.total[blockIdx.y];
  const int lanes = tuning::kReducePartialsThreads / args.columns;
  const int lane = threadIdx.x / args.columns;
  const int64_t column = int64_t(blockIdx.x) * args.columns + threadIdx.x % args.columns;
  const auto* partials = reinterpret_cast<const Partial*>(total.partials) + column;

  wait_for_inputs(args.launch_dependents);
  double sum[1] = {};
  if (column < total.count) {
#pragma unroll tuning::kReducePartialsLoads
    for (int64_t s = lane; s < total.slices; s += lanes) sum[0] += partials[s * total.count];
  }
  sum_lanes<tuning::kReducePartialsThreads>(sum, lane, lanes, args.columns);
  if (lane != 0 || column >= total.count) return;
  const Operand& result = total.result;
  store_one<Storage::Any64>(result.data + column * size_of(result.dtype), result.dtype, sum[0]);
}

// All have as many elements, and as many slices.
void launch_alike(std::span<const PartialSums> partial_sums, Precision precision, Stream stream) {
  ReducePartialsArguments args{};
  std::copy(partial_sums.begin(), partial_sums.end(), args.total);
  const int64_t count = partial_sums[0].count;
  const int64_t slices = partial_sums[0].slices;
  const int lanes =
      power_of_two_covering(ceil_div(slices, tuning::kReducePartialsLoads),
                            tuning::kReducePartialsThreads / tuning::kReducePartialsColumns);
  args.columns = power_of_two_covering(count, tuning::kReducePartialsThreads / lanes);
  const Grid grid{ceil_div(count, args.columns), int64_t(partial_sums.size()),
                  tuning::kReducePartialsThreads};
  args.launch_dependents = grid.launches_dependents();
  const auto kernel = precision == Precision::Double ? reduce_partials_kernel<double>
                                                     : reduce_partials_kernel<float>;
  launch(reinterpret_cast<const void*>(kernel), grid, &args, stream);
}

}  // namespace

// One grid for a long sum of few elements and a short sum of many would be mostly idle threads.
void launch_reduce_partials(std::span<const PartialSums> partial_sums, Precision precision,
                            Stream stream) {
  while (!partial_sums.empty()) {
    const PartialSums& first = partial_sums[0];
    const auto other = std::find_if(partial_sums.begin(), partial_sums.end(), [&](const auto& sum) {
      return sum.count != first.count || sum.slices != first.slices;
    });
    launch_alike({partial_sums.begin(), other}, precision, stream);
    partial_sums = {other, partial_sums.end()};
  }
}

}  // namespace fusewise::cuda
