// Calls of gated_act. `options` are all of that op's.
#pragma once

#include "nodes/common.h"
#include "ops/elementwise/map_op.h"

namespace fusewise::nodes {

inline const ops::MapOp& gate_op() {
  static const auto& kOp = dynamic_cast<const ops::MapOp&>(ops::registered_op("gated_act"));
  return kOp;
}

inline size_t gate_option_index(std::string_view name) {
  return gate_op().position_of(name) - gate_op().inputs();
}

inline const c10::IValue& gate_option(c10::ArrayRef<c10::IValue> options, std::string_view name) {
  return options[gate_option_index(name)];
}

// Whether a packed gate is cut along the last dimension, where x has that many.
inline bool is_last_dim(const Tensor& x, c10::ArrayRef<c10::IValue> options) {
  const int64_t dim = gate_option(options, "dim").toInt();
  return dim == -1 || dim == x.dim() - 1;
}

// x, up and the gate's own bias, which it never has here, and then the options.
inline Stack gate_arguments(const Tensor& x, const Tensor& up, c10::ArrayRef<c10::IValue> options) {
  Stack stack{x, or_none(up), c10::IValue()};
  stack.insert(stack.end(), options.begin(), options.end());
  return stack;
}

inline Tensor gated_act(Stack stack) { return gate_op().dispatch(std::move(stack))[0]; }

}  // namespace fusewise::nodes
