#include "dispatch/backward_op.h"

#include "call/checks.h"
#include "tensor/device_context.h"

namespace fusewise::ops {
namespace {

bool is_gradient(const OperandInfo& input) { return input.kind == Kind::Gradient; }

class NoGradient final : public Op {
 public:
  NoGradient()
      : Op({.name = "_no_gradient",
            .inputs = {{"grad", Role::Data}, {"input", Role::Data}},
            .options = "str op",
            .results = {{"input", Role::Data}},
            .reduction = kNoReduction}) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    if (context.computes()) return decompose(call);
    return {context.empty(call.tensor(1)->sym_sizes(), call.tensor(1)->scalar_type())};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    TORCH_CHECK(false, "fusewise.", call.args[2].toStringView(), ": ", kForInference);
  }
};

}  // namespace

Declaration backward_declaration(const Declaration& forward, std::vector<OperandInfo> inputs,
                                 std::string_view options, std::vector<OperandInfo> results) {
  std::ranges::stable_partition(inputs, is_gradient);
  std::string positional;
  while (!options.empty()) {
    const std::string_view option = options.substr(0, options.find(", "));
    if (option != "*") positional += c10::str(option.substr(0, option.find('=')), ", ");
    options.remove_prefix(std::min(options.size(), option.size() + 2));
  }
  return {.name = (forward.name.starts_with("_") ? "" : "_") + forward.name + "_backward",
          .inputs = std::move(inputs),
          .options = positional + "int wanted",
          .results = std::move(results),
          .reduction = forward.reduction,
          .has_gate = forward.has_gate,
          .overload = forward.overload,
          .backward_of = forward.name};
}

Stack backward_arguments(const Tensors& grads, Args others, InputMask output_mask) {
  Stack stack;
  stack.reserve(grads.size() + others.size() + 1);
  for (const Tensor& grad : grads) stack.push_back(boxed(grad));
  stack.insert(stack.end(), others.begin(), others.end());
  stack.emplace_back(int64_t(output_mask));
  return stack;
}

Args incoming_gradients(const Call& call) {
  return call.args.slice(0, std::ranges::count_if(call.op.declaration().inputs, is_gradient));
}

const Tensor& any_gradient(const Call& call) {
  for (const c10::IValue& grad : incoming_gradients(call)) {
    if (grad.isTensor()) return grad.toTensor();
  }
  fail(call, "every gradient is None, but one must be given");
}

Op& no_gradient() {
  // Never destroyed: an autograd graph may outlive the library's statics.
  static Op& op = *new NoGradient;
  return op;
}

Tensors PublicOp::gradients(const Call& call, const Tensors&, const Tensors& grads,
                            InputMask output_mask) const {
  TORCH_INTERNAL_ASSERT(!declaration().differentiable, "fusewise.", name(), " has no gradients");
  const Tensor& grad = *std::ranges::find_if(grads, &Tensor::defined);
  Tensors found(inputs());
  for (int i = 0; i < inputs(); ++i) {
    if (has_bit(output_mask, i)) found[i] = no_gradient().dispatch({grad, call.args[i], name()})[0];
  }
  return found;
}

}  // namespace fusewise::ops
