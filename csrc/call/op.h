// What an operator is: a declaration, a fused kernel, and a way to differentiate it.
//
// Kernels are boxed: calls from Python arrive that way, and one function then serves every schema.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <vector>

#include "call/declaration.h"

namespace c10 {
class OperatorHandle;
}

namespace fusewise::ops {

using at::ScalarType;
using at::Tensor;
using Args = c10::ArrayRef<c10::IValue>;
using Tensors = c10::SmallVector<Tensor, 4>;
using Stack = std::vector<c10::IValue>;

// A bit for each input of an op.
using InputMask = unsigned;

constexpr bool has_bit(uint64_t mask, int64_t bit) { return (mask >> bit & 1) != 0; }

class DeviceContext;
class Op;

// One call's arguments, in the schema's order.
struct Call {
  const Op& op;
  Args args;
  Args outs = {};  // Empty, or the tensors that take the results.

  // Null where the argument is absent, None or a number.
  [[nodiscard]] const Tensor* tensor(int position) const {
    const bool given = position >= 0 && args[position].isTensor();
    return given && args[position].toTensor().defined() ? &args[position].toTensor() : nullptr;
  }

  [[nodiscard]] Tensor tensor_or_undefined(int position) const {
    return tensor(position) ? *tensor(position) : Tensor();
  }

  // Undefined where an input is None or a number.
  [[nodiscard]] Tensors inputs() const;

  template <class T>
  [[nodiscard]] T option(int position, T absent) const {
    const bool given = position >= 0 && size_t(position) < args.size();
    return !given || args[position].isNone() ? absent : args[position].to<T>();
  }
};

class Op {
 public:
  explicit Op(Declaration declaration);
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  virtual ~Op();

  [[nodiscard]] const Declaration& declaration() const { return declaration_; }
  [[nodiscard]] const std::string& name() const { return declaration_.name; }
  [[nodiscard]] int inputs() const { return int(declaration_.inputs.size()); }
  [[nodiscard]] int results() const { return int(declaration_.results.size()); }
  [[nodiscard]] const OperandInfo& input(int i) const { return declaration_.inputs[i]; }
  [[nodiscard]] const OperandInfo& result(int r) const { return declaration_.results[r]; }
  // Those that decide the shape and dtype of the results. Incoming gradients do not.
  [[nodiscard]] InputMask data_inputs() const { return data_inputs_; }
  // -1 if none has the role.
  [[nodiscard]] int first_input(Role role) const;

  // The inputs and then the options.
  [[nodiscard]] int arguments() const { return int(names_.size()); }
  [[nodiscard]] const std::string& name_of(int position) const { return names_[position]; }
  // -1 if there is no such argument.
  [[nodiscard]] int position_of(std::string_view argument) const;

  // Checks the call, makes the results, and computes them unless they are on the meta device. A
  // backward op leaves undefined those that are not wanted.
  [[nodiscard]] virtual Tensors run(const Call& call, const DeviceContext& context) const = 0;

  // The same from ATen's differentiable ops. A backward op runs as this wherever it is itself
  // differentiated or batched.
  [[nodiscard]] virtual Tensors decompose(const Call& call) const;

  // Calls the op through the dispatcher.
  [[nodiscard]] Tensors dispatch(Stack stack) const;
  [[nodiscard]] Tensors pop_results(Stack& stack) const;
  void bind(const c10::OperatorHandle& handle);

 private:
  Declaration declaration_;
  std::vector<std::string> names_;
  InputMask data_inputs_ = 0;
  std::unique_ptr<c10::OperatorHandle> handle_;
};

// An op that users call. One that is differentiable overrides saves() and gradients().
class PublicOp : public Op {
 public:
  using Op::Op;

  // What backward reads: bits for the inputs, followed by bits for the results.
  [[nodiscard]] virtual InputMask saves(const Call&, InputMask /*output_mask*/) const { return 0; }

  // One gradient for each input, undefined if not wanted. At least one of `grads` is defined. An
  // input that was not saved comes as a stand-in of the same shape and dtype.
  [[nodiscard]] virtual Tensors gradients(const Call& call, const Tensors& results,
                                          const Tensors& grads, InputMask output_mask) const;

  // Forward-mode differentiation. `fused` runs the kernel, whose results have no tangents.
  [[nodiscard]] virtual Tensors with_tangents(const Call& call,
                                              c10::function_ref<Tensors()> fused) const;

  // The private ops that gradients() dispatches to, as far as this op owns them.
  [[nodiscard]] virtual std::vector<Op*> backward_ops() { return {}; }

  // Another overload with the same arguments, if compiled graphs must hold that one.
  [[nodiscard]] virtual const Op* compiled_as() const { return nullptr; }
};

using Ops = std::vector<std::unique_ptr<PublicOp>>;

// The first overload of that name.
PublicOp& find_op(const Ops& ops, std::string_view name);
const PublicOp& registered_op(std::string_view name);

void add_map_ops(Ops& ops);
void add_quant_ops(Ops& ops);
// These two come after the map ops, since they use mul's backward.
void add_row_ops(Ops& ops);
void add_multi_add_op(Ops& ops);
void add_router_ops(Ops& ops);
void add_expert_ops(Ops& ops);
void add_loss_ops(Ops& ops);
void add_group_norm_ops(Ops& ops);
void add_channel_norm_op(Ops& ops);
void add_dropout_op(Ops& ops);

// Gives a kernel's result the tangent, if any, of the same result made by ATen ops.
void take_tangent(const Tensor& result, const Tensor& decomposed);

constexpr const char* kForInference = "is for inference, and cannot be differentiated";

// An undefined tensor goes to the dispatcher as None.
inline c10::IValue boxed(const Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

}  // namespace fusewise::ops
