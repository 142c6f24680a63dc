#include "dispatch/op.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "dispatch/checks.h"

namespace fusewise::ops {

Op::Op(Signature signature) : signature_(std::move(signature)) {
  const c10::FunctionSchema parsed = torch::schema(schema(false).c_str());
  for (const c10::Argument& argument : parsed.arguments()) {
    names_.push_back(argument.name());
    const c10::Type& type = *argument.type();
    if (type.kind() == c10::TypeKind::TensorType) required_tensors_ |= 1U << inputs_;
    if (type.isSubtypeOf(*c10::OptionalType::ofTensor()) || type == *c10::NumberType::get()) {
      ++inputs_;
    }
  }
}

Op::~Op() = default;

std::string Op::schema(bool with_outs) const {
  const auto& [name, parameters, results, outs, overload] = signature_;
  if (!with_outs) {
    std::string returns = "Tensor";
    for (int r = 1; r < results; ++r) returns += ", Tensor";
    return c10::str(name, overload.empty() ? "" : ".", overload, "(", parameters, ") -> ",
                    results > 1 ? "(" + returns + ")" : returns);
  }
  std::string written = parameters.find('*') == std::string::npos ? ", *" : "";
  for (size_t i = 0; i < outs.size(); ++i) {
    written += c10::str(", Tensor(", char('a' + i), "!) ", outs[i]);
  }
  // torch.compile cannot functionalise a custom op that returns its own argument.
  return c10::str(name, ".", overload, overload.empty() ? "" : "_", "out(", parameters, written,
                  ") -> ()");
}

int Op::position_of(std::string_view argument) const {
  const auto found = std::find(names_.begin(), names_.end(), argument);
  return found == names_.end() ? -1 : int(found - names_.begin());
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
  Tensors results;
  const auto first = stack.end() - signature_.results;
  for (auto result = first; result != stack.end(); ++result) {
    results.push_back(std::move(*result).toTensor());
  }
  stack.erase(first, stack.end());
  return results;
}

Tensors PublicOp::with_tangents(const Call& call, c10::function_ref<Tensors()> fused) const {
  const Tensors decomposed = decompose(call);
  Tensors results = fused();
  for (size_t r = 0; r < results.size(); ++r) take_tangent(results[r], decomposed[r]);
  return results;
}

void take_tangent(const Tensor& result, const Tensor& decomposed) {
  const Tensor& tangent = decomposed._fw_grad(0);
  // A copy, because it may be an input's own tangent.
  if (tangent.defined()) result._set_fw_grad(tangent.clone(), 0, /*is_inplace_op=*/false);
}

}  // namespace fusewise::ops
