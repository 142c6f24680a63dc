// The maps that another kernel runs faster than the map engine's own.
#include "cuda/common/precision.cuh"

#include <optional>

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/elementwise/map_kernels.h"
#include "cuda/engine.h"
#include "math/planes/plane_table.h"

namespace fusewise::cuda {
namespace {

constexpr int kColumnPacks = 16;  // Of a block.
constexpr int kColumnLanes = tuning::kSumThreads / kColumnPacks;

struct ColumnSumArguments {
  const char* rows;
  int64_t row_bytes;
  int64_t count;
  int64_t slice_length;
  int64_t packs;
  Operand sums;
  int64_t slice_bytes;
  bool launch_dependents;
};

template <DType kType>
__global__ void __launch_bounds__(tuning::kSumThreads)
    column_sum_kernel(const __grid_constant__ ColumnSumArguments args) {
  constexpr int kLoads = tuning::kSumBytes / 16;
  const int lane = threadIdx.x / kColumnPacks;
  const int64_t pack = int64_t{blockIdx.x} * kColumnPacks + threadIdx.x % kColumnPacks;
  const int64_t first = blockIdx.y * args.slice_length;
  const int length = pack < args.packs ? int(min(args.slice_length, args.count - first)) : 0;
  const char* const column = args.rows + first * args.row_bytes + 16 * pack;

  wait_for_inputs(args.launch_dependents);
  float sum[kShare] = {};
#pragma unroll 1
  for (int row = lane; row < length; row += kLoads * kColumnLanes) {
    uint32_t words[kLoads][4] = {};
    FUSEWISE_UNROLL(u, kLoads) {
      const int own = row + u * kColumnLanes;
      if (own < length) load_words<16>(column + own * args.row_bytes, words[u]);
    }
    FUSEWISE_UNROLL(u, kLoads) {
      FUSEWISE_UNROLL(i, kShare) sum[i] += element<kType>(words[u], i);
    }
  }
  sum_lanes<tuning::kSumThreads>(sum, lane, kColumnLanes, kColumnPacks);
  if (lane != 0 || pack >= args.packs) return;
  with_dtype<Storage::Any32>(args.sums.dtype, [&]<DType kSum>(Typed<kSum>) {
    char* const slice = args.sums.data + blockIdx.y * args.slice_bytes;
    store_pack<kSum, kShare>(slice + pack * kShare * kBytesOf<kSum>, sum);
  });
}

bool has_packs(const Plan& plan, int s) {
  const Operand& operand = plan.operand[s];
  return plan.dim[0].stride[s] == size_of(operand.dtype) && plan.dim[0].size % kShare == 0 &&
         (int64_t(uintptr_t(operand.data)) | plan.dim[1].stride[s]) % 16 == 0;
}

// The gradient of a bias: add's backward, which only sums 16-bit rows.
bool launch_column_sum(const Plan& plan, Stream stream) {
  constexpr int kGrad = slot::kInput + 2, kSum = slot::kSum + 1;
  unsigned slots = 0;
  for (int s = 0; s < slot::kCount; ++s) slots |= unsigned(plan.has(s)) << s;
  if (plan.formula.row != int(ArithmeticRow::add) || plan.precision != Precision::Short ||
      plan.rank != 2 || plan.sum_dim != 1 || slots != (1U << kGrad | 1U << kSum) ||
      !has_packs(plan, kGrad) || !has_packs(plan, kSum)) {
    return false;
  }
  const Dim& rows = plan.dim[1];
  const int64_t packs = plan.dim[0].size / kShare;
  const Grid grid{ceil_div(packs, kColumnPacks), plan.slices, tuning::kSumThreads};
  const ColumnSumArguments args{plan.operand[kGrad].data,
                                rows.stride[kGrad],
                                rows.size,
                                ceil_div(rows.size, plan.slices),
                                packs,
                                plan.operand[kSum],
                                rows.stride[kSum],
                                grid.launches_dependents()};
  const auto kernel = plan.operand[kGrad].dtype == DType::BFloat16
                          ? column_sum_kernel<DType::BFloat16>
                          : column_sum_kernel<DType::Float16>;
  launch(reinterpret_cast<const void*>(kernel), grid, &args, stream);
  return true;
}

std::optional<PlaneFormula> plane_formula_of(ArithmeticRow row) {
  if (row == ArithmeticRow::add) return PlaneFormula::Add;
  if (row == ArithmeticRow::add3) return PlaneFormula::Add3;
  if (row == ArithmeticRow::mul) return PlaneFormula::Mul;
  if (row == ArithmeticRow::addcmul) return PlaneFormula::Addcmul;
  return {};
}

// Along the result's rows, a map would take one element from each sector of a transposed input.
bool launch_transposed(const Plan& plan, Stream stream) {
  const auto formula = plane_formula_of(ArithmeticRow(plan.formula.row));
  if (!formula || plan.rank < 2 || plan.rank > 3 || plan.elements() <= tuning::kSmallElements) {
    return false;
  }
  bool is_transposed = false;
  for (int s = slot::kInput; s < slot::kBias; ++s) {
    const int64_t size = size_of(plan.operand[s].dtype);
    is_transposed |= plan.dim[1].stride[s] == size && plan.dim[0].stride[s] > size;
  }
  if (!is_transposed || std::min(plan.dim[0].size, plan.dim[1].size) < tuning::kNarrowestPlane) {
    return false;
  }
  PlanePlan planes{plan, *formula, {.parameter = plan.options.parameter}};
  if (plan.rank == 2) planes.dim[2] = {1, {}};
  planes.operand[slot::kPlaneOutput] = plan.operand[slot::kOutput];
  for (int d = 0; d < 3; ++d) {
    planes.dim[d].stride[slot::kPlaneOutput] = planes.dim[d].stride[slot::kOutput];
  }
  launch_planes(planes, stream);
  return true;
}

}  // namespace

bool launch_special_map(const Plan& plan, Stream stream) {
  if (plan.formula.family != Family::Arithmetic) return false;
  return plan.direction == Direction::Forward ? launch_transposed(plan, stream)
                                              : launch_column_sum(plan, stream);
}

}  // namespace fusewise::cuda
