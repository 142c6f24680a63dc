#include "products/epilogue.h"

namespace fusewise::products {
namespace {

struct GatedLinear : torch::autograd::Function<GatedLinear> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& second, const OptionalTensor& bias, const Gate& gate,
                        Constants<Tensor> made) {
    const Tensor other = second.value_or(Tensor());
    ctx->save_for_backward({x, other, weight});
    gate.save(ctx);
    ctx->saved_data["has_bias"] = bias.has_value();
    const Tensor product = made.values[0].defined() ? made.values[0] : gate.forward(x, other);
    // linear may return a view, and a node's view cannot be changed in place.
    return at::linear(product, weight, bias).detach();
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

    variable_list found(6);
    if (wants_bias) found[3] = bias_gradient(grad);
    if (!at::GradMode::is_enabled() && wants_x) {
      if (auto made = gate_in_backward(grad, weight, x, second, gate, wants_weight)) {
        found[0] = made->arguments[0];
        if (wants_second) {
          found[2] = gate.is_biased() ? bias_gradient(as_rows(found[0])) : made->arguments[1];
        }
        if (wants_weight) found[1] = weight_gradient(grad, made->product, is_row_major(weight));
        return found;
      }
    }

    // The product is freed before its gradient, of the same size, is made.
    if (wants_weight) {
      found[1] =
          weight_gradient(grad, as_rows(gate.forward(x, second).to(dtype)), is_row_major(weight));
    }
    if (wants_x || wants_second) {
      const Tensor of_product = from_rows(grad.mm(weight.to(dtype)), grads[0]);
      const auto of_gate = gate.backward(of_product, x, second, wants_x, wants_second);
      found[0] = of_gate[0];
      found[2] = of_gate[1];
    }
    return found;
  }
};

}  // namespace

Tensor gated_linear(const Tensor& x, const OptionalTensor& second, const Tensor& weight,
                    const OptionalTensor& bias, const Gate& gate, const Tensor& product) {
  return GatedLinear::apply(x, weight, second, bias, gate, Constants<Tensor>{{product}});
}

}  // namespace fusewise::products
