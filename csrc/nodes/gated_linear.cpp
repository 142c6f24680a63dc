#include "nodes/epilogue.h"
#include "nodes/gate.h"

namespace fusewise::nodes {
namespace {

// The gradients of x and up. The last option, round_steps, has a backward op of its own.
Stack gated_act_backward(const Tensor& grad, Stack stack, int64_t wanted) {
  static const c10::OperatorHandle kPlain = op_named("_gated_act_backward");
  static const c10::OperatorHandle kRounding = op_named("_gated_act_round_steps_backward");
  const bool rounds = stack.back().toBool();
  if (!rounds) stack.pop_back();
  stack.insert(stack.begin(), grad);
  stack.emplace_back(wanted);
  (rounds ? kRounding : kPlain).callBoxed(stack);
  return stack;
}

struct GatedLinear : torch::autograd::Function<GatedLinear> {
  static constexpr bool is_traceable = true;  // By compiled autograd.

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& up, const OptionalTensor& bias,
                        Constants<c10::IValue> constants, Constants<Tensor> made) {
    const Stack& options = constants.values;
    const Tensor second = up.value_or(Tensor());
    ctx->save_for_backward({x, second, weight});
    ctx->saved_data["options"] = as_list(options);
    ctx->saved_data["has_bias"] = bias.has_value();
    const Tensor product =
        made.values[0].defined() ? made.values[0] : gated_act(gate_arguments(x, second, options));
    // linear may return a view, and a node's view cannot be changed in place.
    return at::linear(product, weight, bias).detach();
  }

  // The gradient has the dtype in which forward multiplied, with or without autocast. Autograd
  // casts each result to its input's dtype.
  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &x = saved[0], &up = saved[1], &weight = saved[2];
    const c10::ArrayRef<c10::IValue> options = ctx->saved_data["options"].toListRef();
    const Tensor grad = as_rows(grads[0]);
    const at::ScalarType dtype = grad.scalar_type();
    // An absent tensor has no number among the inputs.
    const bool wants_x = ctx->needs_input_grad(0);
    const bool wants_up = up.defined() && ctx->needs_input_grad(2);
    const bool wants_bias =
        ctx->saved_data["has_bias"].toBool() && ctx->needs_input_grad(up.defined() ? 3 : 2);
    const bool wants_weight = ctx->needs_input_grad(1);

    variable_list found(6);
    if (wants_bias) found[3] = bias_gradient(grad);
    if (!at::GradMode::is_enabled() && wants_x && wants_up == up.defined()) {
      if (auto made = gate_in_backward(grad, weight, x, up, options, wants_weight)) {
        found[0] = made->arguments[0];
        if (wants_weight) found[1] = weight_gradient(grad, made->product, weight);
        if (wants_up) found[2] = made->arguments[1];
        return found;
      }
    }

    const Stack arguments = gate_arguments(x, up, options);
    // The product is freed before its gradient, of the same size, is made.
    if (wants_weight) {
      found[1] = weight_gradient(grad, as_rows(gated_act(arguments).to(dtype)), weight);
    }
    if (wants_x || wants_up) {
      const Tensor of_product = from_rows(grad.mm(weight.to(dtype)), grads[0]);
      const Stack of_gate =
          gated_act_backward(of_product, arguments, int{wants_x} | int{wants_up} << 1);
      if (wants_x) found[0] = of_gate[0].toTensor();
      if (wants_up) found[2] = of_gate[1].toTensor();
    }
    return found;
  }
};

}  // namespace

Tensor gated_linear(const Tensor& x, const OptionalTensor& up, const Tensor& weight,
                    const OptionalTensor& bias, const Stack& options, const Tensor& product) {
  return GatedLinear::apply(x, weight, up, bias, Constants<c10::IValue>{options},
                            Constants<Tensor>{{product}});
}

}  // namespace fusewise::nodes
