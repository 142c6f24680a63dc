// The elementwise op between the matrix products of an MLP.
#pragma once

#include "ops/elementwise/map_op.h"
#include "products/common.h"

namespace fusewise::products {

// gated_act(x, up) or bias_act(x, bias), with all of that op's options. `second` is up or the bias.
class Gate {
 public:
  enum class Kind : uint8_t { Gated, Biased };

  Gate(Kind kind, Stack options) : kind_(kind), options_(std::move(options)) {}

  explicit Gate(AutogradContext* saved)
      : Gate(Kind(saved->saved_data["kind"].toInt()),
             saved->saved_data["options"].toListRef().vec()) {}

  void save(AutogradContext* ctx) const {
    ctx->saved_data["kind"] = int64_t(kind_);
    ctx->saved_data["options"] = as_list(options_);
  }

  // bias_act, with the options of this gated unit.
  [[nodiscard]] Gate as_biased() const {
    Gate biased(Kind::Biased, {});
    for (int i = biased.op().inputs(); i < biased.op().arguments(); ++i) {
      biased.options_.push_back(option(biased.op().name_of(i)));
    }
    return biased;
  }

  [[nodiscard]] bool is_biased() const { return kind_ == Kind::Biased; }
  [[nodiscard]] const ops::MapOp& op() const { return handles().forward; }

  [[nodiscard]] const Stack& options() const { return options_; }
  [[nodiscard]] const c10::IValue& option(std::string_view name) const {
    return options_[index_of(name)];
  }
  void set_option(std::string_view name, c10::IValue value) {
    options_[index_of(name)] = std::move(value);
  }

  // Whether the packing or the bias lies along the last dimension of x.
  [[nodiscard]] bool is_along_rows(const Tensor& x) const {
    const int64_t dim = option("dim").toInt();
    return dim == -1 || dim == x.dim() - 1;
  }

  [[nodiscard]] Stack arguments(const Tensor& x, const Tensor& second) const {
    Stack stack{x, ops::boxed(second)};
    stack.resize(op().inputs());  // gated_act's own bias is None.
    stack.insert(stack.end(), options_.begin(), options_.end());
    return stack;
  }

  [[nodiscard]] Tensor forward(const Tensor& x, const Tensor& second) const {
    return op().dispatch(arguments(x, second))[0];
  }

  // The gradients of x and `second`, as far as they are wanted.
  [[nodiscard]] std::array<Tensor, 2> backward(const Tensor& grad, const Tensor& x,
                                               const Tensor& second, bool wants_x,
                                               bool wants_second) const {
    Stack stack = arguments(x, second);
    stack.insert(stack.begin(), grad);
    stack.emplace_back(int64_t{wants_x} | int64_t{wants_second} << 1);
    handles().backward.callBoxed(stack);
    return {wants_x ? stack[0].toTensor() : Tensor(),
            wants_second ? stack[1].toTensor() : Tensor()};
  }

 private:
  struct Handles {
    explicit Handles(const std::string& name)
        : forward(dynamic_cast<const ops::MapOp&>(ops::registered_op(name))),
          backward(op_named("_" + name + "_backward")) {}

    const ops::MapOp& forward;
    c10::OperatorHandle backward;
  };

  [[nodiscard]] const Handles& handles() const {
    static const Handles kGated("gated_act"), kBiased("bias_act");
    return is_biased() ? kBiased : kGated;
  }

  [[nodiscard]] size_t index_of(std::string_view name) const {
    return op().position_of(name) - op().inputs();
  }

  Kind kind_;
  Stack options_;
};

}  // namespace fusewise::products
