// What an operator is: a schema, a fused kernel, and a way to differentiate it.
//
// Kernels are boxed: calls from Python arrive that way, and one function then serves every schema.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <vector>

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

struct Signature {
  std::string name;
  std::string parameters;  // As in a schema. Inputs (Tensor, Tensor? and Scalar) come first.
  int results = 1;
  std::vector<std::string> outs = {};  // The keywords of the `out` overload, if it has one.
  std::string overload = {};
};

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

  template <class T>
  [[nodiscard]] T option(int position, T absent) const {
    return position < 0 || args[position].isNone() ? absent : args[position].to<T>();
  }
};

class Op {
 public:
  explicit Op(Signature signature);
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;
  virtual ~Op();

  [[nodiscard]] const Signature& signature() const { return signature_; }
  [[nodiscard]] std::string schema(bool with_outs) const;
  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] InputMask required_tensors() const { return required_tensors_; }
  [[nodiscard]] int arguments() const { return int(names_.size()); }
  [[nodiscard]] const std::string& name_of(int position) const { return names_[position]; }
  // -1 if there is no such argument.
  [[nodiscard]] int position_of(std::string_view argument) const;

  // Checks the call, makes the results, and computes them unless they are on the meta device.
  [[nodiscard]] virtual Tensors run(const Call& call) const = 0;

  // The same from ATen's differentiable ops. A backward op runs as this wherever it is itself
  // differentiated or batched.
  [[nodiscard]] virtual Tensors decompose(const Call& call) const;

  // Calls the op through the dispatcher.
  [[nodiscard]] Tensors dispatch(Stack stack) const;
  [[nodiscard]] Tensors pop_results(Stack& stack) const;
  void bind(const c10::OperatorHandle& handle);

 private:
  Signature signature_;
  std::vector<std::string> names_;
  int inputs_ = 0;
  InputMask required_tensors_ = 0;
  std::unique_ptr<c10::OperatorHandle> handle_;
};

// An op that users call.
class PublicOp : public Op {
 public:
  using Op::Op;

  // What backward reads: bits for the inputs, followed by bits for the results.
  [[nodiscard]] virtual InputMask saves(const Call& call, InputMask output_mask) const = 0;

  // One gradient for each input, undefined if not wanted. At least one of `grads` is defined. An
  // input that was not saved comes as a stand-in of the same shape and dtype.
  [[nodiscard]] virtual Tensors gradients(const Call& call, const Tensors& results,
                                          const Tensors& grads, InputMask output_mask) const = 0;

  // Forward-mode differentiation. `fused` runs the kernel, whose results have no tangents.
  [[nodiscard]] virtual Tensors with_tangents(const Call& call,
                                              c10::function_ref<Tensors()> fused) const;

  // The private op that gradients() dispatches to, if this op owns one.
  [[nodiscard]] virtual Op* backward_op() { return nullptr; }
};

using Ops = std::vector<std::unique_ptr<PublicOp>>;

void add_map_ops(Ops& ops);
void add_quant_ops(Ops& ops);
void add_norm_ops(Ops& ops);
void add_multi_add_op(Ops& ops);  // After the map ops: its backward is mul's.
void add_normalize_sum_op(Ops& ops);
void add_router_op(Ops& ops);

// Gives a kernel's result the tangent, if any, of the same result decomposed from ATen ops.
void take_tangent(const Tensor& result, const Tensor& decomposed);

constexpr const char* kForInference = "is for inference, and cannot be differentiated";

// An undefined tensor goes to the dispatcher as None.
inline c10::IValue boxed(const Tensor& tensor) {
  return tensor.defined() ? c10::IValue(tensor) : c10::IValue();
}

}  // namespace fusewise::ops
