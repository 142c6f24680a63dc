#include "products/matmul.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include "products/few_rows.h"

namespace fusewise::products {
namespace {

// One of the ops of compiled.cpp. They give the gate's arguments, or their gradients, as rows.
GateResults call_gated(const char* op, Stack stack, const Gate& gate, const Tensor& like,
                       bool has_product) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  stack.insert(stack.end(), gate.options().begin(), gate.options().end());
  op_named(op).callBoxed(stack);
  GateResults results{{}, stack[0].toTensorVector()};
  if (has_product) {
    results.product = results.arguments.back();
    results.arguments.pop_back();
  }
  for (Tensor& argument : results.arguments) argument = from_rows(argument, like);
  return results;
}

}  // namespace

Tensor Matmul::linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  if (auto made = few_rows(x, weight, bias)) return made->front();
  const Tensor rows = as_rows(x), matrix = weight.t();
  return from_rows(bias ? bias->addmm(rows, matrix) : rows.mm(matrix), x);
}

void Matmul::linear_into(Tensor& total, const Tensor& rows, const Tensor& weight,
                         const OptionalTensor& bias) {
  bias ? at::addmm_out(total, *bias, rows, weight.t()) : total.addmm_(rows, weight.t());
}

Tensor Matmul::input_gradient(const Tensor& grad, const Tensor& weight, const Tensor& total) {
  // Backward may run under an autocast that forward did not.
  const at::ScalarType dtype = grad.scalar_type();
  return total.defined() ? total.to(dtype).addmm_(grad, weight) : grad.mm(weight).to(dtype);
}

Tensor Matmul::weight_gradient(const Tensor& grad, const Tensor& rows, int64_t form,
                               double scaling) {
  if ((form & kRowMajor) == 0) return weight_gradient(rows, grad, form | kRowMajor, scaling).t();
  const bool is_plain = !at::GradMode::is_enabled() && !at::areAnyTensorSubclassLike({grad, rows});
  if ((form & kWide) != 0 && is_plain && grad.size(0) > 0 && grad.dtype() == rows.dtype()) {
    Tensor wide = grad.new_empty({grad.size(1), rows.size(1)}, at::kFloat);
    return at::addmm_out(wide, wide, grad.t(), rows, at::kFloat, /*beta=*/0, scaling);
  }
  return scaling == 1 ? grad.t().mm(rows) : scaled_product(grad.t(), rows, scaling);
}

// The backward of our `add` sums columns at the speed of memory, which ATen's sum does not.
Tensor Matmul::bias_gradient(const Tensor& grad) {
  if (grad.sym_size(0) == 0 || grad.key_set().has(c10::DispatchKey::Python)) return grad.sum(0);
  static const c10::OperatorHandle kAddBackward = op_named("_add_backward");
  Stack stack{grad, grad, grad[0], c10::IValue(), /*wanted=*/int64_t{0b10}};
  kAddBackward.callBoxed(stack);
  return stack[1].toTensor();
}

std::optional<GateResults> Matmul::gated_forward(const Tensor& x, at::TensorList weights,
                                                 const Tensor& bias, const Gate& gate,
                                                 bool keeps_arguments) const {
  if (caller_ == Caller::Compiler) {
    return call_gated("_gated_projections", {as_rows(x.detach()), weights.vec(), keeps_arguments},
                      gate, x, true);
  }
  if (auto made = gate_in_forward(x, weights, bias, gate, keeps_arguments)) return made;
  if (keeps_arguments || gate.is_biased()) return {};
  const auto made = few_rows(x, weights, {}, &gate);
  return made ? std::optional(GateResults{as_rows(made->front()), {}}) : std::nullopt;
}

std::optional<GateResults> Matmul::gated_backward(const Tensor& grad, const Tensor& weight,
                                                  const Tensor& x, const Tensor& second,
                                                  const Gate& gate, bool wants_product) const {
  if (caller_ == Caller::Eager) {
    return gate_in_backward(grad, weight, x, second, gate, wants_product);
  }
  const Tensor up = second.defined() ? as_rows(second) : second;
  return call_gated("_gated_linear_backward",
                    {grad.contiguous(), weight, as_rows(x), ops::boxed(up), wants_product}, gate, x,
                    wants_product);
}

}  // namespace fusewise::products
