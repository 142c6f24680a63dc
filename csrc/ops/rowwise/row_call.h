// Runs a formula of math/rows.h on tensors: as a kernel, or as differentiable ATen ops.
#pragma once

#include "tensor/device_context.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {

// Tensors broadcast against the shape. An undefined one is an addend of 0, a weight of 1, or an
// output that is not wanted.
struct RowCall {
  RowFormula formula;
  RowOptions<double> options;
  Tensors inputs;
  int weight = -1;  // Among the inputs.

  // `column_sums` takes the formula's last output, added up over the rows.
  void run(const DeviceContext& context, c10::IntArrayRef shape, const Order& order,
           const Tensors& outputs, const Tensor& column_sums = {}) const;

  // Every output, in float32 or float64, and not yet added up.
  [[nodiscard]] Tensors decompose() const;
};

// Double if any of them is float64.
Precision precision_of(std::initializer_list<c10::ArrayRef<Tensor>> lists);

}  // namespace fusewise::ops
