#include "products/matmul.h"

namespace fusewise::products {
namespace {

// The kernel wants two matrices, and every other row of one is a matrix too.
bool unbinds(const Tensor& x, const std::vector<Tensor>& weights, const Gate& gate) {
  const Tensor& packed = weights[0];
  return weights.size() == 1 && gate.option("interleaved").toBool() && gate.is_along_rows(x) &&
         is_dense_weight(packed) && may_gate_in_forward(x, packed.size(0) / 2, gate);
}

}  // namespace

GateResults gate_of_linears(const Tensor& x, const std::vector<Tensor>& weights, const Gate& gate) {
  std::vector<Tensor> arguments;
  arguments.reserve(weights.size());
  for (const Tensor& weight : weights) arguments.push_back(Matmul::linear(x, weight));
  return {gate.forward(arguments[0], arguments.size() == 2 ? arguments[1] : Tensor()), arguments};
}

Tensor gated_mlp(const Tensor& x, const std::vector<Tensor>& weights, const Tensor& down,
                 const Gate& gate, const Matmul& matmul) {
  if (unbinds(x, weights, gate)) {
    Gate separate = gate;
    separate.set_option("interleaved", false);
    separate.set_option("dim", -1);
    return gated_mlp(x, weights[0].unflatten(0, {-1, 2}).unbind(1), down, separate, matmul);
  }
  const bool records = at::GradMode::is_enabled() &&
                       (x.requires_grad() || std::ranges::any_of(weights, &Tensor::requires_grad));
  // The nodes record what the kernel computed, and so need no backward pass for it.
  const GateResults made =
      matmul.gated_forward(x, weights, {}, gate, records).value_or(GateResults{});
  const Tensor product = made.product.defined() ? from_rows(made.product, x) : Tensor();
  if (!records) {
    return Matmul::linear(product.defined() ? product : gate_of_linears(x, weights, gate).product,
                          down);
  }
  const std::vector<Tensor> arguments =
      linears(x, weights, std::vector<OptionalTensor>(weights.size()), made.arguments);
  const OptionalTensor up = arguments.size() == 2 ? OptionalTensor(arguments[1]) : std::nullopt;
  return gated_linear(arguments[0], up, down, {}, gate, matmul, product);
}

}  // namespace fusewise::products
