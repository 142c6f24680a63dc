#include "call/op.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "call/checks.h"

namespace fusewise::ops {

Tensors Call::inputs() const {
  Tensors tensors;
  for (int i = 0; i < op.inputs(); ++i) tensors.push_back(tensor_or_undefined(i));
  return tensors;
}

Op::Op(Declaration declaration) : declaration_(std::move(declaration)) {
  const c10::FunctionSchema parsed = torch::schema(declaration_.schema(false).c_str());
  for (const c10::Argument& argument : parsed.arguments()) {
    const bool is_tensor = argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
    TORCH_CHECK(!is_tensor || arguments() < inputs(), "fusewise.", name(), ": the tensor ",
                argument.name(), " must be declared among the inputs, with its role");
    names_.push_back(argument.name());
  }
  for (int i = 0; i < inputs(); ++i) {
    data_inputs_ |= InputMask(is_data(input(i).role) && input(i).kind != Kind::Gradient) << i;
  }
}

Op::~Op() = default;

int Op::position_of(std::string_view argument) const {
  const auto found = std::find(names_.begin(), names_.end(), argument);
  return found == names_.end() ? -1 : int(found - names_.begin());
}

int Op::first_input(Role role) const {
  const auto found = std::ranges::find(declaration_.inputs, role, &OperandInfo::role);
  return found == declaration_.inputs.end() ? -1 : int(found - declaration_.inputs.begin());
}

Tensors Op::decompose(const Call& call) const { fail(call, kForInference); }

void Op::bind(const c10::OperatorHandle& handle) {
  handle_ = std::make_unique<c10::OperatorHandle>(handle);
}

Tensors Op::dispatch(Stack stack) const {
  handle_->callBoxed(stack);
  return pop_results(stack);
}

Tensors Op::pop_results(Stack& stack) const {
  Tensors popped;
  const auto first = stack.end() - results();
  for (auto result = first; result != stack.end(); ++result) {
    popped.push_back(std::move(*result).toTensor());
  }
  stack.erase(first, stack.end());
  return popped;
}

Tensors PublicOp::with_tangents(const Call& call, c10::function_ref<Tensors()> fused) const {
  const Tensors decomposed = decompose(call);
  Tensors results = fused();
  for (size_t r = 0; r < results.size(); ++r) take_tangent(results[r], decomposed[r]);
  return results;
}

PublicOp& find_op(const Ops& ops, std::string_view name) {
  const auto found = std::ranges::find(ops, name, &Op::name);
  TORCH_CHECK(found != ops.end(), "fusewise.", name, " must be added before the ops that use it");
  return **found;
}

void take_tangent(const Tensor& result, const Tensor& decomposed) {
  const Tensor& tangent = decomposed._fw_grad(0);
  // A copy, because it may be an input's own tangent.
  if (tangent.defined()) result._set_fw_grad(tangent.clone(), 0, /*is_inplace_op=*/false);
}

}  // namespace fusewise::ops
