#include "products/epilogue.h"

namespace fusewise::products {
namespace {

// The kernel wants two matrices, and every other row of one is a matrix too.
bool unbinds(const Tensor& x, const std::vector<Tensor>& weights, const Gate& gate) {
  const Tensor& packed = weights[0];
  return weights.size() == 1 && gate.option("interleaved").toBool() && gate.is_along_rows(x) &&
         is_dense_weight(packed) && may_gate_in_forward(x, packed.size(0) / 2, gate);
}

}  // namespace

Tensor gated_mlp(const Tensor& x, const std::vector<Tensor>& weights, const Tensor& down,
                 const Gate& gate) {
  if (unbinds(x, weights, gate)) {
    Gate separate = gate;
    separate.set_option("interleaved", false);
    separate.set_option("dim", -1);
    return gated_mlp(x, weights[0].unflatten(0, {-1, 2}).unbind(1), down, separate);
  }
  const bool records = at::GradMode::is_enabled() &&
                       (x.requires_grad() || std::ranges::any_of(weights, &Tensor::requires_grad));
  // The nodes record what the kernel computed, and so need no backward pass for it.
  const GateResults made = gate_in_forward(x, weights, {}, gate, records).value_or(GateResults{});
  const Tensor product = made.product.defined() ? from_rows(made.product, x) : Tensor();
  if (!records && product.defined()) return at::linear(product, down);

  std::vector<Tensor> arguments;
  if (records) {
    arguments = linears(x, weights, std::vector<OptionalTensor>(weights.size()), made.arguments);
  } else {
    for (const Tensor& weight : weights) arguments.push_back(at::linear(x, weight));
  }
  const OptionalTensor up = arguments.size() == 2 ? OptionalTensor(arguments[1]) : std::nullopt;
  if (records) return gated_linear(arguments[0], up, down, {}, gate, product);
  return at::linear(gate.forward(arguments[0], up.value_or(Tensor())), down);
}

}  // namespace fusewise::products
