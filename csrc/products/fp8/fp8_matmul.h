// The products of matmul.h in FP8. Forward's operands have a scale for each row. One that backward
// needs transposed gets the largest of those, so that no pass looks for the maxima of columns.
#pragma once

#include "products/gate.h"

namespace torch {
class Library;
}

namespace fusewise::products::fp8 {

struct Rows {
  Tensor values;
  Tensor scales;  // A column.
};

struct Transposed {
  Tensor values;  // Padded with columns of zeros.
  Tensor scales;  // A row, which repeats one number for each row of the values.

  [[nodiscard]] Transposed narrow(const c10::SymInt& first, const c10::SymInt& rows) const {
    return {values.narrow_symint(0, first, rows), scales};
  }
};

// What the layers of one input share, as `_fp8_input` lists it.
struct Input {
  explicit Input(at::TensorList list)
      : rows{list[0], list[1]},
        transposed(list.size() > 2 ? Transposed{list[2], list[3]} : Transposed{}) {}

  Rows rows;
  Transposed transposed;  // Only for a weight's gradient.
};

// The operands. These record nothing for autograd.

Rows quantised(const Tensor& x);
Transposed transposed(const Rows& rows);
// Of weights one above the other, from their own values and the scales that forward found.
Transposed transposed(at::TensorList weights, at::TensorList scales);

// gated_act(x, up), or with a `bias` bias_act(x, bias). The tensors are rows.
struct GateInputs {
  Tensor x, up, bias;
  Gate options;  // gated_act's.

  [[nodiscard]] Gate gate() const { return bias.defined() ? options.as_biased() : options; }
  [[nodiscard]] const Tensor& second() const { return bias.defined() ? bias : up; }
};

Rows quantised_gate(const GateInputs& inputs);

struct GateGradient {
  Rows of_arguments;  // x's beside up's.
  Rows result;        // The gate's, once more, if its scales are given.
};
GateGradient quantised_gate_backward(const Tensor& grad, const GateInputs& inputs,
                                     const Tensor& result_scales);

// The products.

Tensor linear(const Rows& x, const Rows& weight, const OptionalTensor& bias, at::ScalarType dtype);
void linear_into(Tensor& out, const Rows& x, const Rows& weight, const OptionalTensor& bias);
Tensor input_gradient(const Rows& grad, const Transposed& weight, at::ScalarType dtype);
Tensor weight_gradient(const Transposed& grad, const Transposed& x, at::ScalarType dtype);
Tensor bias_gradient(const Transposed& grad);

// For a node's backward, which has only rounded copies of what it would differentiate.
void refuse_double_backward();

void define_product_ops(torch::Library& library);
void define_operand_ops(torch::Library& library);
void define_node_ops(torch::Library& library);

}  // namespace fusewise::products::fp8
