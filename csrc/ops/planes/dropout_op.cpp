// `_dropout(x, addend, keep)`: keep act(x) + addend, where `keep` comes from `_draw_dropout`.
#include "ops/planes/plane_call.h"

#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "math/rowwise/dropout_norm.h"
#include "tensor/keep.h"

namespace fusewise::ops {
namespace {

constexpr const char* kDropoutOptions = "*, str? act=None, float beta=1.0";

// A checked call of the op or its backward op. `third` is the addend or the gradient.
class DropoutCall {
 public:
  DropoutCall(const Call& call, std::string_view third)
      : call_(call),
        x_(*call.tensor(call.op.position_of("x"))),
        keep_(*call.tensor(call.op.position_of("keep"))),
        third_(call.tensor_or_undefined(call.op.position_of(third))),
        options_(act_options(call)) {
    check_dtypes(call);
    check_rank(call, call.op.position_of("x"), 1);
    check_roles(call, x_.sym_sizes(), ~(1U << call.op.position_of("keep")));
    check_keep(call, x_.sym_sizes());
  }

  [[nodiscard]] Tensor run(const DeviceContext& context, PlaneFormula formula,
                           ScalarType dtype) const {
    Tensor result = context.empty(x_.sym_sizes(), dtype);
    if (!context.computes() || result.numel() == 0) return result;
    const std::array<int64_t, 3> shape{1, x_.numel() / x_.size(-1), x_.size(-1)};
    const auto plane_of = [&](const Tensor& t) { return t.defined() ? t.reshape(shape) : t; };
    const PlaneCall planes(context, shape, plane_precision(call_, {x_, result}), options_);
    planes.store(formula,
                 {plane_of(x_), holds_draw(keep_) ? keep_[0] : plane_of(keep_), plane_of(third_)},
                 plane_of(result));
    return result;
  }

  template <class F>
  [[nodiscard]] Tensor decompose(ScalarType dtype) const {
    const ScalarType wide = compute_dtype(call_.inputs());
    const PlaneInputs inputs{x_.to(wide), keep_factors(keep_, x_.sym_sizes(), wide),
                             widened(third_, wide)};
    return apply_to_tensors<F>(inputs, options_)[0].to(dtype);
  }

 private:
  const Call& call_;
  const Tensor& x_;
  const Tensor& keep_;
  Tensor third_;
  PlaneOptions<double> options_;
};

class DropoutBackward final : public Op {
 public:
  explicit DropoutBackward(const Declaration& forward)
      : Op(backward_declaration(forward, {gradient_of(0), operands::kX, math::kKeep},
                                kDropoutOptions, {operands::kX})) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    return {parse(call).run(context, PlaneFormula::DropoutBackward, call.tensor(1)->scalar_type())};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    return {parse(call).decompose<math::DropoutBackward>(call.tensor(1)->scalar_type())};
  }

 private:
  [[nodiscard]] DropoutCall parse(const Call& call) const {
    any_gradient(call);
    return {call, name_of(0)};
  }
};

class Dropout final : public PublicOp {
 public:
  Dropout()
      : PublicOp({.name = "_dropout",
                  .inputs = {operands::kX, {"addend", Role::Data, Kind::Optional}, math::kKeep},
                  .options = c10::str(kDropoutOptions, ", ScalarType? out_dtype=None"),
                  .results = {kOut},
                  .reduction = kAlongRows}),
        backward_(declaration()) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    return {DropoutCall(call, "addend").run(context, PlaneFormula::Dropout, dtype_of(call))};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    return {DropoutCall(call, "addend").decompose<math::Dropout>(dtype_of(call))};
  }

  [[nodiscard]] InputMask saves(const Call& call, InputMask) const override {
    return 1U << kKeep | InputMask(!call.args[kAct].isNone()) << kX;
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors&, const Tensors& grads,
                                  InputMask output_mask) const override {
    Tensors found(inputs());
    if (has_bit(output_mask, kAddend)) found[kAddend] = grads[0];
    if (!has_bit(output_mask, kX)) return found;
    const Stack others{call.args[kX], call.args[kKeep], call.args[kAct], call.args[kBeta]};
    found[kX] = backward_.dispatch(backward_arguments(grads, others, 1))[0];
    return found;
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override { return {&backward_}; }

 private:
  enum Argument : int { kX, kAddend, kKeep, kAct, kBeta, kOutDtype };

  static ScalarType dtype_of(const Call& call) {
    return float_dtype(call, kOutDtype, promoted_dtype(call));
  }

  DropoutBackward backward_;
};

}  // namespace

void add_dropout_op(Ops& ops) { ops.push_back(std::make_unique<Dropout>()); }

}  // namespace fusewise::ops
