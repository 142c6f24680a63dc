#include "dispatch/backward_op.h"

#include "dispatch/checks.h"

namespace fusewise::ops {

Signature backward_signature(const Signature& forward, int grads, std::string_view parameters,
                             int results) {
  std::string list;
  for (int g = 0; g < grads; ++g) list += c10::str("Tensor? grad", g, ", ");
  while (!parameters.empty()) {
    const std::string_view parameter = parameters.substr(0, parameters.find(", "));
    if (parameter != "*") list += c10::str(parameter.substr(0, parameter.find('=')), ", ");
    parameters.remove_prefix(std::min(parameters.size(), parameter.size() + 2));
  }
  return {"_" + forward.name + "_backward", list + "int wanted", results, {}, forward.overload};
}

Stack backward_arguments(const Tensors& grads, Args parameters, InputMask output_mask) {
  Stack stack;
  stack.reserve(grads.size() + parameters.size() + 1);
  for (const Tensor& grad : grads) stack.push_back(boxed(grad));
  stack.insert(stack.end(), parameters.begin(), parameters.end());
  stack.emplace_back(int64_t(output_mask));
  return stack;
}

void check_gradients(const Call& call, int count, c10::SymIntArrayRef shape) {
  for (int g = 0; g < count; ++g) {
    if (const Tensor* grad = float_input(call, g)) {
      check_shape(call, call.op.name_of(g), *grad, shape);
    }
  }
}

const Tensor& any_gradient(const Call& call, Args grads) {
  for (const c10::IValue& grad : grads) {
    if (grad.isTensor()) return grad.toTensor();
  }
  fail(call, "every gradient is None, but one must be given");
}

Tensors fill_unwanted(Tensors gradients, const Tensor& grad) {
  for (Tensor& gradient : gradients) {
    if (!gradient.defined()) gradient = grad.new_empty({0}, at::kFloat);
  }
  return gradients;
}

}  // namespace fusewise::ops
