// The boundary between the ops and a device's kernels.
#pragma once

#include <cstdint>
#include <span>

#include "engine/plane_plans.h"
#include "engine/row_plans.h"

namespace fusewise {

// A cudaStream_t, on the current device. The CPU ignores it.
using Stream = void*;

class Engine {
 public:
  virtual ~Engine() = default;

  // Runs a plan that has at least one element.
  virtual void map(const Plan& plan, Stream stream) const = 0;

  // Whether to add up a map's sums in the kernel. If not, a plan without `sum_dim` stores their
  // terms, each in its own place.
  [[nodiscard]] virtual bool sums_in_kernel(const Plan& plan) const = 0;

  // Sets plan.sum_dim, to one of the dimensions with a bit in `candidates`, and plan.slices.
  virtual void choose_slices(Plan& plan, uint64_t candidates) const = 0;

  // Whether a sum of one slice can be stored as it is, in any dtype.
  [[nodiscard]] virtual bool stores_whole_sums() const = 0;

  virtual void reduce_partials(std::span<const PartialSums> partial_sums, Precision precision,
                               Stream stream) const = 0;

  // The slices that a row formula's column sums need.
  [[nodiscard]] virtual int64_t row_slices(const RowPlan& plan) const = 0;

  [[nodiscard]] virtual int64_t row_scratch_bytes(const RowPlan& plan) const = 0;

  // The length of the slices in which to add up along plan.sum_dim.
  [[nodiscard]] virtual int64_t plane_slice(const PlanePlan& plan) const = 0;

  // These too need at least one element.
  virtual void rows(const RowPlan& plan, Stream stream) const = 0;
  virtual void planes(const PlanePlan& plan, Stream stream) const = 0;
  virtual void groups(const GroupPlan& plan, Stream stream) const = 0;
  virtual void quantise(const QuantPlan& plan, Stream stream) const = 0;
  virtual void weighted_sum(const WeightedSumPlan& plan, Stream stream) const = 0;
  virtual void route(const RouterPlan& plan, Stream stream) const = 0;
  virtual void loss(const LossPlan& plan, Stream stream) const = 0;

  virtual void sort_by_expert(const ExpertSortPlan& plan, Stream stream) const = 0;
};

// The longest of the candidate dimensions, or the innermost if that has `enough` elements.
inline int pick_sum_dim(const Plan& plan, uint64_t candidates, int64_t enough) {
  if ((candidates & 1) != 0 && plan.dim[0].size >= enough) return 0;
  int longest = -1;
  for (int d = 0; d < plan.rank; ++d) {
    if ((candidates >> d & 1) == 0) continue;
    if (longest < 0 || plan.dim[d].size > plan.dim[longest].size) longest = d;
  }
  return longest;
}

}  // namespace fusewise
