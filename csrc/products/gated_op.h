// Defines a private op whose last arguments are gated_act's options.
#pragma once

#include <torch/library.h>

#include "products/gate.h"

namespace fusewise::products {

using ops::Args;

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

}  // namespace fusewise::products
