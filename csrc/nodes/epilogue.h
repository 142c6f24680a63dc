// A gate inside a matrix product (cuda/gemm/gate_gemm.h). These functions record nothing for
// autograd, and give nothing where that kernel cannot run or would be slower.
#pragma once

#include "nodes/nodes.h"

namespace fusewise::nodes {

struct GateResults {
  Tensor product;  // As rows.
  // Shaped like the gate's arguments, x and up or a packed x: their values, or their gradients.
  std::vector<Tensor> arguments;
};

// The gate of x's linear layers, of which there are two or a packed one. Without
// `keeps_arguments`, the product alone is stored.
std::optional<GateResults> gate_in_forward(const Tensor& x, at::TensorList weights,
                                           c10::ArrayRef<c10::IValue> options,
                                           bool keeps_arguments);

// The backward of linear(gated_act(x, up), weight) as far as x and up. `grad` comes as rows.
std::optional<GateResults> gate_in_backward(const Tensor& grad, const Tensor& weight,
                                            const Tensor& x, const Tensor& up,
                                            c10::ArrayRef<c10::IValue> options, bool wants_product);

// Whether gate_in_forward would take x and weights of `columns` rows, if they were laid out well.
bool may_gate_in_forward(const Tensor& x, int64_t columns);

// Overrides the rule of cuda/tuning.h, for tests and measurements, until it is given no value.
void force_epilogue(std::optional<bool> used);

}  // namespace fusewise::nodes
