#include "cuda/common/split.h"

namespace fusewise::cuda {

int count_axes(const Plan& plan) {
  int axes = 0;
  for (int d = 0; d < plan.rank; ++d) axes += int(d != plan.sum_dim && plan.dim[d].size > 1);
  return axes;
}

Split needed_split(const Plan& plan, int most_axes) {
  int shortest = -1;
  int widest = -1;
  int64_t widest_reach = -1;
  int64_t count = 1;
  int64_t reach[slot::kCount] = {};
  for (int d = 0; d < plan.rank; ++d) {
    const Dim& dim = plan.dim[d];
    if (d == plan.sum_dim || dim.size == 1) continue;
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
  if (count_axes(plan) > most_axes) return {shortest, plan.dim[shortest].size / 2};
  if (count <= INT32_MAX && *std::max_element(reach, reach + slot::kCount) <= INT32_MAX) return {};
  // Both halves stay aligned.
  constexpr int64_t kAlignment = 1024;
  const int64_t half = plan.dim[widest].size / 2;
  return {widest, half > kAlignment ? half / kAlignment * kAlignment : half};
}

}  // namespace fusewise::cuda
