// Fits a plan to the kernels' 32-bit offset calculator.
#pragma once

#include <algorithm>

#include "cuda/common/arguments.h"

namespace fusewise::cuda {

// Where to split a plan that reaches over 2^31 bytes or has too many dimensions; `dim` is -1 if it
// fits. The summed dimension is never split.
struct Split {
  int dim = -1;
  int64_t at = 0;
};
Split needed_split(const Plan& plan, int most_axes = kUsualAxes);

// The dimensions that an offset calculator would have.
int count_axes(const Plan& plan);

// Calls run(subplan) for subplans that fit and together cover the plan.
template <class Run>
void for_each_32bit_split(const Plan& plan, Split split, const Run& run,
                          int most_axes = kUsualAxes) {
  if (split.dim < 0) return run(plan);
  Plan subplan = plan;
  Dim& dim = subplan.dim[split.dim];
  dim.size = split.at;
  for_each_32bit_split(subplan, needed_split(subplan, most_axes), run, most_axes);
  dim.size = plan.dim[split.dim].size - split.at;
  for (int s = 0; s < slot::kCount; ++s) {
    if (subplan.has(s)) subplan.operand[s].data += split.at * dim.stride[s];
  }
  for_each_32bit_split(subplan, needed_split(subplan, most_axes), run, most_axes);
}

// Over every dimension but the summed one, the innermost in packs of `width`. The kernel's operand
// p is the plan's slots[p].
template <int kOperands, int kAxes>
void fill_offset_calculator(OffsetCalculator<kOperands, kAxes>& calc, const Plan& plan,
                            const int* slots, int width) {
  calc.count = 1;
  calc.inner_axes = 0;
  uint32_t outer_size = 1;
  std::fill_n(calc.outer_stride, kOperands, 0);
  for (int d = 0; d < plan.rank; ++d) {
    const int pack = d == 0 ? width : 1;
    const auto size = uint32_t(plan.dim[d].size / pack);
    if (d == plan.sum_dim || size == 1) continue;
    if (outer_size > 1) {
      auto& axis = calc.axis[calc.inner_axes++];
      axis.size = IntDivider::of(outer_size);
      std::copy_n(calc.outer_stride, kOperands, axis.stride);
    }
    for (int p = 0; p < kOperands; ++p) {
      calc.outer_stride[p] = uint32_t(plan.dim[d].stride[slots[p]] * pack);
    }
    outer_size = size;
    calc.count *= size;
  }
}

// Calls run(subplan) for a kernel that walks along each row itself: subplans of whole rows.
template <class Run>
void for_each_run_of_rows(const Plan& plan, const Run& run) {
  Plan rows = plan;
  rows.sum_dim = 0;
  rows.slices = 1;
  for_each_32bit_split(rows, needed_split(rows), run);
}

}  // namespace fusewise::cuda
