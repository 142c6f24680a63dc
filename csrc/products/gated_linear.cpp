#include "products/matmul.h"

namespace fusewise::products {
namespace {

struct GatedLinear : torch::autograd::Function<GatedLinear> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& second, const OptionalTensor& bias, const Gate& gate,
                        const Matmul& matmul, Constants<Tensor> made) {
    const Tensor other = second.value_or(Tensor());
    ctx->save_for_backward({x, other, weight});
    gate.save(ctx);
    matmul.save(ctx);
    ctx->saved_data["has_bias"] = bias.has_value();
    const Tensor product = made.values[0].defined() ? made.values[0] : gate.forward(x, other);
    return Matmul::linear(product, weight, bias);
  }

  // The gradient has the dtype in which forward multiplied, with or without autocast. Autograd
  // casts each result to its input's dtype.
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &x = saved[0], &second = saved[1], &weight = saved[2];
    const Gate gate(ctx);
    const Tensor grad = as_rows(grads[0]);
    const at::ScalarType dtype = grad.scalar_type();
    // An absent tensor has no number among the inputs.
    const bool wants_x = ctx->needs_input_grad(0);
    const bool wants_second = second.defined() && ctx->needs_input_grad(2);
    const bool wants_bias =
        ctx->saved_data["has_bias"].toBool() && ctx->needs_input_grad(second.defined() ? 3 : 2);
    const bool wants_weight = ctx->needs_input_grad(1);

    variable_list found(7);
    if (wants_bias) found[3] = Matmul::bias_gradient(grad);
    if (!at::GradMode::is_enabled() && wants_x) {
      if (auto made = Matmul(ctx).gated_backward(grad, weight, x, second, gate, wants_weight)) {
        found[0] = made->arguments[0];
        if (wants_second) {
          found[2] =
              gate.is_biased() ? Matmul::bias_gradient(as_rows(found[0])) : made->arguments[1];
        }
        if (wants_weight)
          found[1] = Matmul::weight_gradient(grad, made->product, gradient_form(weight));
        return found;
      }
    }

    // The product is freed before its gradient, of the same size, is made.
    if (wants_weight) {
      found[1] = Matmul::weight_gradient(grad, as_rows(gate.forward(x, second).to(dtype)),
                                         gradient_form(weight));
    }
    if (wants_x || wants_second) {
      const Tensor of_product = from_rows(Matmul::input_gradient(grad, weight.to(dtype)), grads[0]);
      const auto of_gate = gate.backward(of_product, x, second, wants_x, wants_second);
      found[0] = of_gate[0];
      found[2] = of_gate[1];
    }
    return found;
  }
};

}  // namespace

Tensor gated_linear(const Tensor& x, const OptionalTensor& second, const Tensor& weight,
                    const OptionalTensor& bias, const Gate& gate, const Matmul& matmul,
                    const Tensor& product) {
  return GatedLinear::apply(x, weight, second, bias, gate, matmul, Constants<Tensor>{{product}});
}

}  // namespace fusewise::products
