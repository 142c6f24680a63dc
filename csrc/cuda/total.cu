// The second pass of a sum: adds up the slices.
#include <algorithm>

#include "cuda/engine.h"
#include "cuda/launch.h"
#include "cuda/reduce.cuh"
#include "cuda/wait.cuh"

namespace fusewise::cuda {
namespace {

constexpr int kMostTotals = slot::kCount - slot::kSum;

struct TotalArguments {
  Total total[kMostTotals];
  int columns;  // Of a block; its other threads share the slices.
  bool release_early;
};

template <class Partial>
__global__ void __launch_bounds__(tuning::kTotalThreads)
    total_kernel(const __grid_constant__ TotalArguments args) {
  const Total& total = args.total[blockIdx.y];
  const int lanes = tuning::kTotalThreads / args.columns;
  const int lane = threadIdx.x / args.columns;
  const int64_t column = int64_t(blockIdx.x) * args.columns + threadIdx.x % args.columns;
  const auto* partials = reinterpret_cast<const Partial*>(total.partials) + column;

  wait_for_inputs(args.release_early);
  double sum[1] = {};
  if (column < total.count) {
#pragma unroll 8
    for (int64_t s = lane; s < total.slices; s += lanes) sum[0] += partials[s * total.count];
  }
  sum_lanes<tuning::kTotalThreads>(sum, lane, lanes, args.columns);
  if (lane != 0 || column >= total.count) return;
  const Operand& result = total.result;
  store_one<Storage::Any64>(result.data + column * size_of(result.dtype), result.dtype, sum[0]);
}

}  // namespace

void launch_totals(std::span<const Total> totals, Precision precision, Stream stream) {
  TotalArguments args{};
  std::copy(totals.begin(), totals.end(), args.total);
  int64_t count = 0;
  int64_t slices = 0;
  for (const Total& total : totals) {
    count = std::max(count, total.count);
    slices = std::max(slices, total.slices);
  }
  // A thread waits for about eight loads at once; eight columns are one 32-byte sector.
  const int lanes = power_of_two_covering(ceil_div(slices, 8), tuning::kTotalThreads / 8);
  args.columns = power_of_two_covering(count, tuning::kTotalThreads / lanes);
  const Grid grid{ceil_div(count, args.columns), int64_t(totals.size()), tuning::kTotalThreads};
  args.release_early = grid.releases_early();
  const auto kernel = precision == Precision::Double ? total_kernel<double> : total_kernel<float>;
  launch(reinterpret_cast<const void*>(kernel), grid, &args, stream);
}

}  // namespace fusewise::cuda
