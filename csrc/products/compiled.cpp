// gated_mlp for a compiler. It traces through `_gated_mlp`, and so through the nodes that eager
// mode runs. Those leave the two other ops in its graph, for the products that may hold the gate.
#include <torch/library.h>

#include "products/matmul.h"

namespace fusewise::products {
namespace {

using ops::Args;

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

// The op's last arguments are gated_act's options.
template <c10::IValue (*kRun)(Args, const Gate&)>
void with_gate(const c10::OperatorHandle& handle, Stack* stack) {
  const ops::Op& gated_act = ops::registered_op("gated_act");
  const size_t count = handle.schema().arguments().size();
  const Args options = torch::jit::last(*stack, gated_act.arguments() - gated_act.inputs());
  c10::IValue result = kRun(torch::jit::last(*stack, count), {Gate::Kind::Gated, options.vec()});
  torch::jit::drop(*stack, count);
  stack->push_back(std::move(result));
}

template <c10::IValue (*kRun)(Args, const Gate&)>
void define_gated(torch::Library& library, const char* name, const char* operands,
                  const char* returns, c10::DispatchKey key) {
  const std::string& options = ops::registered_op("gated_act").declaration().options;
  library.def(c10::str(name, "(", operands, ", ", options, ") -> ", returns).c_str(),
              {at::Tag::pt2_compliant_tag});
  library.impl(name,
               torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&with_gate<kRun>>()));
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
}

}  // namespace fusewise::products
