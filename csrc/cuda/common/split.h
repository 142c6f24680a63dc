// Fits a plan to the kernels' 32-bit offset calculator.
#pragma once

#include <span>

#include "cuda/common/arguments.h"

namespace fusewise::cuda {

// Where to split a plan that reaches over 2^31 bytes or has too many dimensions; `dim` is -1 if it
// fits. The summed dimension is never split.
struct Split {
  int dim = -1;
  int64_t at = 0;
};
Split needed_split(const Plan& plan);

// Calls run(subplan) for subplans that fit and together cover the plan.
template <class Run>
void for_each_32bit_split(const Plan& plan, Split split, const Run& run) {
  if (split.dim < 0) return run(plan);
  Plan subplan = plan;
  Dim& dim = subplan.dim[split.dim];
  dim.size = split.at;
  for_each_32bit_split(subplan, needed_split(subplan), run);
  dim.size = plan.dim[split.dim].size - split.at;
  for (int s = 0; s < slot::kCount; ++s) {
    if (subplan.has(s)) subplan.operand[s].data += split.at * dim.stride[s];
  }
  for_each_32bit_split(subplan, needed_split(subplan), run);
}

// Over every dimension but the summed one, the innermost in packs of `width`. Operand p is
// slots[p].
void fill_offset_calculator(OffsetCalculator& offset_calc, const Plan& plan,
                            std::span<const int> slots, int width);

// Calls run(subplan) for a kernel that walks along each row itself: subplans of whole rows.
template <class Run>
void for_each_run_of_rows(const Plan& plan, const Run& run) {
  Plan rows = plan;
  rows.sum_dim = 0;
  rows.slices = 1;
  for_each_32bit_split(rows, needed_split(rows), run);
}

}  // namespace fusewise::cuda
