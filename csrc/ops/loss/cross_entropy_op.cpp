// cross_entropy. Its overload `rows` gives each row's loss, with the statistics that backward
// needs.
#include "tensor/tensor_value.h"

#include <ATen/ops/stack.h>

#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "math/loss/cross_entropy.h"
#include "tensor/column_indices.h"
#include "tensor/device_context.h"

namespace fusewise::ops {
namespace {

constexpr const char* kLossOptions = "float label_smoothing=0.0, float? softcap=None";

std::string row_loss_options() { return c10::str("*, int ignore_index=-100, ", kLossOptions); }

// A checked call of the overload `rows`, or of its backward op.
struct LossCall {
  const Call& call;
  const Tensor& logits;
  const Tensor& target;
  LossOptions<double> options;

  explicit LossCall(const Call& call)
      : call(call),
        logits(*call.tensor(call.op.position_of("logits"))),
        target(*call.tensor(call.op.position_of("target"))) {
    const int first = call.op.position_of("logits");
    check_dtypes(call);
    check_rank(call, first, 1);
    check_roles(call, logits.sym_sizes(), 0b11U << first);
    const Args given = call.args.slice(call.op.inputs());
    options.ignore_index = given[0].toInt();
    options.smoothing = given[1].toDouble();
    if (!(options.smoothing >= 0 && options.smoothing <= 1)) {
      fail(call, "label_smoothing is ", options.smoothing, ", but must be from 0 to 1");
    }
    options.caps = !given[2].isNone();
    if (!options.caps) return;
    options.softcap = given[2].toDouble();
    options.inverse_softcap = 1 / options.softcap;
    if (!(options.softcap >= 1e-30 && options.softcap <= 1e30)) {
      fail(call, "softcap is ", options.softcap, ", but must be from 1e-30 to 1e30, or None");
    }
  }

  [[nodiscard]] Tensor counts() const { return target.ne(options.ignore_index); }

  // A GPU would have to synchronise for this, so its kernel asserts instead.
  void check_targets() const {
    const Tensor dense = target.cpu().contiguous();
    for (const int64_t value : c10::IntArrayRef(dense.const_data_ptr<int64_t>(), dense.numel())) {
      if (value == options.ignore_index || (value >= 0 && value < logits.size(-1))) continue;
      fail<c10::IndexError>(call, "target holds ", value, ", but must be from 0 to ",
                            logits.size(-1) - 1, ", or ignore_index, which is ",
                            options.ignore_index);
    }
  }

  // `gradient` is undefined in forward.
  void run(const DeviceContext& context, const Tensor& row_loss, const Tensor& statistics,
           const Tensor& gradient = {}) const {
    if (context.is_cpu() || logits.size(-1) == 0) check_targets();
    if (logits.numel() == 0) return;
    const Tensor readable =
        context.is_cpu() || logits.stride(-1) == 1 ? logits : logits.contiguous();
    const int64_t rank = logits.dim();
    LossPlan plan;
    plan.direction = gradient.defined() ? Direction::Backward : Direction::Forward;
    plan.loss_options = options;
    PlanBuilder builder(plan, logits.sizes(), row_major(rank), /*rows=*/true);
    builder.place(slot::kLogits, View::of(readable, rank));
    const Tensor per_row[] = {context.on_device(target), context.on_device(row_loss)};
    for (int n = 0; n < 2; ++n) {
      View view = View::of(per_row[n], rank - 1);
      view.strides.push_back(0);
      builder.place(slot::kTarget + n, view);
    }
    builder.place(slot::kStatistics, View::of(statistics, rank));
    if (gradient.defined()) builder.place(slot::kLogitsGradient, View::to_write(gradient, rank));
    builder.coalesce_dimensions();
    context.engine().loss(plan, context.stream());
  }
};

// The same formulas on whole tensors. The statistics are found again, so that they have
// derivatives.
class TensorLoss {
 public:
  explicit TensorLoss(const LossCall& loss)
      : loss_(loss),
        counts_(loss.counts()),
        logits_(at::where(counts_.unsqueeze(-1), loss.logits.to(compute_dtype(loss.logits)), 0)),
        z_(math::capped<TensorMath>(TensorValue(logits_), loss.options).tensor({})),
        is_target_(column_indices(z_).eq(loss.target.unsqueeze(-1))),
        per_class_(z_.new_full({}, z_.sym_size(-1)).reciprocal()),
        top_(z_.detach().logsumexp(-1, /*keepdim=*/true)),
        log_sum_(z_.sub(top_).logsumexp(-1, /*keepdim=*/true)) {}

  [[nodiscard]] Tensors forward() const {
    const TensorValue of_target(at::where(is_target_, z_, 0).sum(-1, /*keepdim=*/true));
    const TensorValue total(z_.sum(-1, /*keepdim=*/true));
    const Tensor losses = masked(softmax().loss(of_target, total, per_class_, loss_.options));
    return {losses.squeeze(-1), at::stack({top_.squeeze(-1), log_sum_.detach().squeeze(-1)}, -1)};
  }

  [[nodiscard]] Tensor backward(const Tensor& grad) const {
    const TensorValue counted(at::where(counts_, grad, 0).unsqueeze(-1));
    return masked(softmax().gradient<TensorMath>(TensorValue(logits_),
                                                 TensorValue(is_target_.to(z_.scalar_type())),
                                                 counted, per_class_, loss_.options))
        .to(loss_.logits.scalar_type());
  }

 private:
  [[nodiscard]] math::Softmax<TensorValue> softmax() const {
    return {TensorValue(top_), TensorValue(log_sum_)};
  }

  [[nodiscard]] Tensor masked(const TensorValue& rows) const {
    return at::where(counts_.unsqueeze(-1), rows.tensor({}), 0);
  }

  const LossCall& loss_;
  Tensor counts_;
  Tensor logits_;
  Tensor z_;
  Tensor is_target_;
  TensorValue per_class_;
  Tensor top_;  // Near enough to the largest z for log_sum_ to keep its digits.
  Tensor log_sum_;
};

// It has an `out` overload, with which linear_cross_entropy writes over its logits.
class LossBackward final : public Op {
 public:
  explicit LossBackward(const Op& forward) : Op(declare(forward.declaration())) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const LossCall loss(call);
    const Tensor& logits = loss.logits;
    const Tensor& statistics = *call.tensor(kStatistics);
    check_shape(call, name_of(kGrad), any_gradient(call), loss.target.sym_sizes());
    check_shape(call, name_of(kStatistics), statistics, with_last(logits.sym_sizes(), 2));
    const Tensor gradient = context.result(
        0, logits.sym_sizes(), dense_strides(logits.sym_sizes(), row_major(logits.dim())),
        logits.scalar_type());
    if (!context.computes()) return {gradient};
    if (gradient.size(-1) > 1 && gradient.stride(-1) != 1) {
      fail(call, "out has strided rows, but must have dense ones");
    }
    const ScalarType dtype = compute_dtype(logits);
    loss.run(context, any_gradient(call).to(dtype), statistics.to(dtype).contiguous(), gradient);
    return {gradient};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const LossCall loss(call);
    return {TensorLoss(loss).backward(any_gradient(call))};
  }

 private:
  enum Input : int { kGrad, kLogits, kTarget, kStatistics };

  static Declaration declare(const Declaration& forward) {
    Declaration backward =
        backward_declaration(forward,
                             {gradient_of(0, operands::kRowLoss), operands::kLogits,
                              operands::kTarget, operands::kStatistics},
                             row_loss_options(), {operands::kLogits});
    backward.overload = "";
    backward.has_out = true;
    return backward;
  }
};

class RowLosses final : public PublicOp {
 public:
  RowLosses()
      : PublicOp({.name = "cross_entropy",
                  .inputs = {operands::kLogits, operands::kTarget},
                  .options = row_loss_options(),
                  .results = {operands::kRowLoss, operands::kStatistics},
                  .reduction = kAlongRows,
                  .overload = "rows"}),
        backward_(*this) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const LossCall loss(call);
    const ScalarType dtype = compute_dtype(loss.logits);
    Tensors made{context.empty(loss.target.sym_sizes(), dtype),
                 context.empty(with_last(loss.logits.sym_sizes(), 2), dtype)};
    if (!context.computes()) return made;
    loss.run(context, made[0], made[1]);
    if (loss.logits.size(-1) == 0) {  // Every row is ignored.
      for (const Tensor& result : made) result.zero_();
    }
    return made;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const LossCall loss(call);
    return TensorLoss(loss).forward();
  }

  // Both inputs and the statistics.
  [[nodiscard]] InputMask saves(const Call&, InputMask) const override { return 0b1011; }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask) const override {
    if (!grads[0].defined()) return Tensors(inputs());
    Stack others = call.args.vec();
    others.insert(others.begin() + inputs(), results[1].detach());
    return {backward_.dispatch(backward_arguments({grads[0]}, others, 1))[0], Tensor()};
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override { return {&backward_}; }

 private:
  LossBackward backward_;
};

class CrossEntropy final : public PublicOp {
 public:
  explicit CrossEntropy(const Op& rows)
      : PublicOp({.name = "cross_entropy",
                  .inputs = rows.declaration().inputs,
                  .options =
                      c10::str("*, int ignore_index=-100, str reduction=\"mean\", ", kLossOptions),
                  .results = {operands::kRowLoss},
                  .reduction = kAlongRows,
                  .composite = true}),
        rows_(rows) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext&) const override {
    return decompose(call);
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const int reduction = choice(call, kReduction, {"none", "sum", "mean"});
    Stack stack = call.args.vec();
    stack.erase(stack.begin() + kReduction);
    const Tensor losses = rows_.dispatch(std::move(stack))[0];
    if (reduction == 0) return {losses};
    if (reduction == 1) return {losses.sum()};
    return {losses.sum().div(call.tensor(kTarget)->ne(call.args[kIgnoreIndex].toInt()).sum())};
  }

 private:
  enum Argument : int { kLogits, kTarget, kIgnoreIndex, kReduction };

  const Op& rows_;
};

}  // namespace

void add_loss_ops(Ops& ops) {
  auto rows = std::make_unique<RowLosses>();
  ops.push_back(std::make_unique<CrossEntropy>(*rows));
  ops.push_back(std::move(rows));
}

}  // namespace fusewise::ops
