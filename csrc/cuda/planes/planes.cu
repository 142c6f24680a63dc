// The host side of the plane engine.
#include "cuda/planes/plane_kernel.cuh"

#include <algorithm>

#include "cuda/common/launch.h"
#include "cuda/engine.h"

namespace fusewise::cuda {
namespace {

struct PlaneKernel {
  const void* kernel[2];  // In float32 and in float64.
  int inputs;
};

template <class F>
PlaneKernel plane_kernel_of() {
  return {{reinterpret_cast<const void*>(plane_kernel<F, Storage::Any32>),
           reinterpret_cast<const void*>(plane_kernel<F, Storage::Any64>)},
          F::kInputs};
}

// Sums run down the columns, and a result is stored along the rows.
PlanePlan oriented(const PlanePlan& plan) {
  return plan.led_by(plan.sum_dim >= 0 ? 1 - plan.sum_dim : plan.dense_dim(slot::kPlaneOutput));
}

PlaneOperand plane_operand(const PlanePlan& plan, int s) {
  const auto& [data, dtype, constant] = plan.operand[s];
  PlaneOperand found{data, {}, constant, dtype};
  for (int d = 0; d < 3; ++d) found.stride[d] = plan.dim[d].stride[s];
  found.kind = found.stride[1] == 0   ? PlaneOperand::ByColumn
               : found.stride[0] == 0 ? PlaneOperand::ByRow
                                      : PlaneOperand::Square;
  const int d = s == slot::kPlaneOutput ? 0 : plan.dense_dim(s);
  found.is_transposed = d == 1;
  found.has_packs = plan.precision != Precision::Double && found.stride[d] == size_of(dtype) &&
                    plan.dim[d].size % kShare == 0 && plan.has_aligned_lines(s, d);
  return found;
}

}  // namespace

int64_t choose_plane_slice(const PlanePlan& given) {
  const PlanePlan plan = oriented(given);
  const int64_t squares =
      ceil_div(plan.dim[0].size, kPlaneColumns) * ceil_div(plan.dim[1].size, kPlaneColumns);
  return kPlaneColumns * (plan.sum_dim >= 0 ? tuning::summed_squares(squares)
                                            : tuning::stored_squares(squares * plan.dim[2].size));
}

void launch_planes(const PlanePlan& given, Stream stream) {
  if (launch_dense_planes(given, stream) || launch_dense_dropout(given, stream)) return;
#define FUSEWISE_KERNEL(name, Formula) plane_kernel_of<math::Formula>(),
  static const PlaneKernel kKernels[] = {FUSEWISE_PLANE_FORMULAS(FUSEWISE_KERNEL)};
#undef FUSEWISE_KERNEL
  const PlanePlan plan = oriented(given);
  const PlaneKernel& chosen = kKernels[int(plan.plane_formula)];
  const bool is_double = plan.precision == Precision::Double;
  const int square = plane_rows(is_double) * kPlaneColumns;

  PlaneArguments args{};
  int places = 0;
  for (int s = 0; s < slot::kCount; ++s) {
    PlaneOperand& operand = args.operand[s] = plane_operand(plan, s);
    operand.place = places;
    if (s < chosen.inputs) places += operand.kind == PlaneOperand::Square ? square : kPlaneColumns;
  }
  if (plan.sum_dim >= 0) {  // The inputs are no longer needed by then.
    args.operand[slot::kPlaneOutput].place = 0;
    places = std::max(places, kPlaneStep * kPlaneColumns);
  } else if (!args.operand[slot::kPlaneOutput].has_packs) {
    places += square;
  }
  args.columns = plan.dim[0].size;
  args.rows = plan.dim[1].size;
  args.slice_length = plan.sum_dim >= 0 ? plan.slice_length : choose_plane_slice(plan);
  args.column_blocks = IntDivider::of(uint32_t(ceil_div(args.columns, kPlaneColumns)));
  args.slices = IntDivider::of(uint32_t(ceil_div(args.rows, args.slice_length)));
  args.options32 = plan.plane_options.as<float>();
  args.options64 = plan.plane_options;
  args.is_short = plan.precision == Precision::Short;
  const int64_t blocks = plan.dim[2].size * args.column_blocks.value * args.slices.value;
  if (blocks > INT32_MAX) throw std::length_error("fusewise: too many samples for one call");
  const Grid grid{blocks, 1, kPlaneThreads, places * (is_double ? sizeof(double) : sizeof(float))};
  args.launch_dependents = grid.launches_dependents();
  launch(chosen.kernel[is_double], grid, &args, stream);
}

}  // namespace fusewise::cuda
