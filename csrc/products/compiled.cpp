// gated_mlp for a compiler. It traces through `_gated_mlp`, and so through the nodes that eager
// mode runs. Those leave the two other ops in its graph, for the products that may hold the gate.
#include "products/fp8/fp8_matmul.h"
#include "products/gated_op.h"
#include "products/matmul.h"

namespace fusewise::products {
namespace {

c10::IValue flattened(GateResults results) {
  if (results.product.defined()) results.arguments.push_back(results.product);
  return results.arguments;
}

c10::IValue traced_mlp(Args args, const Gate& gate) {
  return gated_mlp(args[0].toTensor(), args[1].toTensorVector(), args[2].toTensor(), gate,
                   Matmul(Matmul::Caller::Compiler));
}

c10::IValue projections(Args args, const Gate& gate) {
  const Tensor& x = args[0].toTensor();
  const std::vector<Tensor> weights = args[1].toTensorVector();
  const bool keeps_arguments = args[2].toBool();
  if (auto made = Matmul().gated_forward(x, weights, {}, gate, keeps_arguments))
    return flattened(*made);
  GateResults results = gate_of_linears(x, weights, gate);
  if (!keeps_arguments) results.arguments.clear();
  return flattened(results);
}

c10::IValue linear_backward(Args args, const Gate& gate) {
  const Tensor &grad = args[0].toTensor(), &down = args[1].toTensor(), &x = args[2].toTensor();
  const Tensor up = args[3].toOptional<Tensor>().value_or(Tensor());
  const bool wants_product = args[4].toBool();
  if (auto made = Matmul().gated_backward(grad, down, x, up, gate, wants_product))
    return flattened(*made);
  const auto [of_x, of_up] =
      gate.backward(Matmul::input_gradient(grad, down), x, up, true, up.defined());
  GateResults results{wants_product ? gate.forward(x, up) : Tensor(), {of_x}};
  if (up.defined()) results.arguments.push_back(of_up);
  return flattened(results);
}

}  // namespace

void define_compiled_ops() {
  using enum c10::DispatchKey;
  // Never destroyed, like the ops that it builds on.
  static auto& library =
      *new torch::Library(torch::Library::FRAGMENT, "fusewise", std::nullopt, __FILE__, __LINE__);
  define_gated<traced_mlp>(library, "_gated_mlp", "Tensor x, Tensor[] weights, Tensor down",
                           "Tensor", CompositeImplicitAutograd);
  // These take matrices, and give the gate's arguments or their gradients, and then its result.
  define_gated<projections>(library, "_gated_projections",
                            "Tensor x, Tensor[] weights, bool keeps_arguments", "Tensor[]",
                            CompositeExplicitAutograd);
  define_gated<linear_backward>(
      library, "_gated_linear_backward",
      "Tensor grad, Tensor down, Tensor x, Tensor? up, bool wants_product", "Tensor[]",
      CompositeExplicitAutograd);
  fp8::define_product_ops(library);
  fp8::define_operand_ops(library);
  fp8::define_node_ops(library);
}

}  // namespace fusewise::products
