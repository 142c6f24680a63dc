#include "cuda/common/split.h"

#include <algorithm>

namespace fusewise::cuda {

Split needed_split(const Plan& plan) {
  int axes = 0;
  int shortest = -1;
  int widest = -1;
  int64_t widest_reach = -1;
  int64_t count = 1;
  int64_t reach[slot::kCount] = {};
  for (int d = 0; d < plan.rank; ++d) {
    const Dim& dim = plan.dim[d];
    if (d == plan.sum_dim || dim.size == 1) continue;
    ++axes;
    count *= dim.size;
    int64_t longest_stride = 1;
    for (int s = 0; s < slot::kCount; ++s) {
      reach[s] += (dim.size - 1) * dim.stride[s];
      longest_stride = std::max(longest_stride, dim.stride[s]);
    }
    if (d > 0 && (shortest < 0 || dim.size <= plan.dim[shortest].size)) shortest = d;
    if ((dim.size - 1) * longest_stride > widest_reach) {
      widest = d;
      widest_reach = (dim.size - 1) * longest_stride;
    }
  }
  if (axes > kMaxAxes) return {shortest, plan.dim[shortest].size / 2};
  if (count <= INT32_MAX && *std::max_element(reach, reach + slot::kCount) <= INT32_MAX) return {};
  // Both halves stay aligned.
  constexpr int64_t kAlignment = 1024;
  const int64_t half = plan.dim[widest].size / 2;
  return {widest, half > kAlignment ? half / kAlignment * kAlignment : half};
}

void fill_offset_calculator(OffsetCalculator& offset_calc, const Plan& plan,
                            std::span<const int> slots, int width) {
  offset_calc.count = 1;
  offset_calc.inner_axes = 0;
  uint32_t outer_size = 1;
  std::fill_n(offset_calc.outer_stride, slots.size(), 0);
  for (int d = 0; d < plan.rank; ++d) {
    const int pack = d == 0 ? width : 1;
    const auto size = uint32_t(plan.dim[d].size / pack);
    if (d == plan.sum_dim || size == 1) continue;
    if (outer_size > 1) {
      OffsetCalculator::Axis& axis = offset_calc.axis[offset_calc.inner_axes++];
      axis.size = IntDivider::of(outer_size);
      std::copy_n(offset_calc.outer_stride, slots.size(), axis.stride);
    }
    for (size_t p = 0; p < slots.size(); ++p) {
      offset_calc.outer_stride[p] = uint32_t(plan.dim[d].stride[slots[p]] * pack);
    }
    outer_size = size;
    offset_calc.count *= size;
  }
}

}  // namespace fusewise::cuda
