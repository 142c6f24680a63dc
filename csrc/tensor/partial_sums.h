// Sums in two passes, and so in a fixed order: a kernel writes slices of partial sums to scratch
// memory, and a second one adds the slices up.
//
//   PartialSumBuffers buffers(context, plan.precision);
//   plan.operand[slot] = buffers.add(result, slices);
//   context.engine().rows(plan, context.stream());
//   buffers.reduce();
#pragma once

#include "tensor/device_context.h"

namespace fusewise::ops {

class PartialSumBuffers {
 public:
  PartialSumBuffers(const DeviceContext& context, Precision precision)
      : context_(context), precision_(precision) {}

  // Scratch memory for `slices` dense copies of `result`, which is dense too.
  Operand add(const Tensor& result, int64_t slices);

  // Fills every result with the sum of its slices.
  void reduce() const;

 private:
  const DeviceContext& context_;
  Precision precision_;
  Tensors scratch_;
  c10::SmallVector<PartialSums, kMostSums> sums_;
};

}  // namespace fusewise::ops
