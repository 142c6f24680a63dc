#include "products/matmul.h"

namespace fusewise::products {
namespace {

// Records bias_act(x, bias), which the epilogue may have computed.
struct Activation : torch::autograd::Function<Activation> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& bias, const Gate& gate,
                        Constants<Tensor> made) {
    ctx->save_for_backward({x, bias});
    gate.save(ctx);
    return made.values[0].defined() ? made.values[0] : gate.forward(x, bias);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const auto [of_x, of_bias] = Gate(ctx).backward(
        grads[0], saved[0], saved[1], ctx->needs_input_grad(0), ctx->needs_input_grad(1));
    return {of_x, of_bias, {}, {}};
  }
};

}  // namespace

OptionalTensor linear_act(const Tensor& x, const Tensor& weight, const Tensor& bias,
                          const Gate& gate, const OptionalTensor& down,
                          const OptionalTensor& down_bias) {
  // Addresses have no say here: a checkpoint must save the same tensors when it recomputes.
  if (!is_dense_weight(weight) || !may_gate_in_forward(x, weight.size(0), gate)) return {};
  const bool records = at::GradMode::is_enabled() &&
                       (x.requires_grad() || weight.requires_grad() || bias.requires_grad());
  const Matmul matmul;
  const GateResults made =
      matmul.gated_forward(x, weight, bias, gate, records).value_or(GateResults{});
  Tensor product = made.product.defined() ? from_rows(made.product, x) : Tensor();
  if (records) {
    const Tensor projected = linears(x, {weight}, {std::nullopt}, made.arguments)[0];
    if (down && is_dense_weight(*down)) {
      return gated_linear(projected, bias, *down, down_bias, gate, matmul, product);
    }
    product = Activation::apply(projected, bias, gate, Constants<Tensor>{{product}});
  } else if (!product.defined()) {
    return {};
  }
  return down ? Matmul::linear(product, *down, down_bias) : product;
}

}  // namespace fusewise::products
