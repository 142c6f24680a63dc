#include "tensor/partial_sums.h"

#include "tensor/plan_builder.h"

namespace fusewise::ops {

Operand PartialSumBuffers::add(const Tensor& result, int64_t slices) {
  TORCH_INTERNAL_ASSERT(sums_.size() < kMostSums);
  const ScalarType dtype = precision_ == Precision::Double ? at::kDouble : at::kFloat;
  scratch_.push_back(context_.empty({c10::SymInt(slices * result.numel())}, dtype));
  const Operand partials = View::of(scratch_.back(), 1).operand;
  sums_.push_back({partials.data, slices, result.numel(), View::of(result, result.dim()).operand});
  return partials;
}

void PartialSumBuffers::reduce() const {
  context_.engine().reduce_partials({sums_.data(), sums_.size()}, precision_, context_.stream());
}

}  // namespace fusewise::ops
