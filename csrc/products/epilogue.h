// A gate inside a matrix product (cuda/gemm/gate_gemm.h). These functions record nothing for
// autograd, and give nothing where that kernel cannot run or would be slower.
#pragma once

#include "products/gate.h"

namespace fusewise::products {

struct GateResults {
  Tensor product;  // As rows.
  // Shaped like the gate's arguments, x and up or x alone: their values, or their gradients.
  std::vector<Tensor> arguments;
};

// The gate of x's linear layers, of which there are two, a packed one, or one and the `bias` of a
// biased gate. Without `keeps_arguments`, the product alone is stored.
std::optional<GateResults> gate_in_forward(const Tensor& x, at::TensorList weights,
                                           const Tensor& bias, const Gate& gate,
                                           bool keeps_arguments);

// The backward of linear(gate(x, second), weight) as far as x and up. `grad` comes as rows.
std::optional<GateResults> gate_in_backward(const Tensor& grad, const Tensor& weight,
                                            const Tensor& x, const Tensor& second, const Gate& gate,
                                            bool wants_product);

// Whether gate_in_forward would take x and weights of `columns` rows, if they were laid out well.
bool may_gate_in_forward(const Tensor& x, int64_t columns, const Gate& gate);

// Whether its sizes and strides suit the kernel.
bool is_dense_weight(const Tensor& weight);

// Overrides the rule of cuda/tuning.h, for tests and measurements, until it is given no value.
void force_epilogue(std::optional<bool> used);

}  // namespace fusewise::products
