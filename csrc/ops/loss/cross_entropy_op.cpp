// cross_entropy and cross_entropy_argmax. Each reduces the rows' losses, which another overload
// gives with the statistics that backward needs.
#include "tensor/tensor_value.h"

#include <ATen/ops/index.h>
#include <ATen/ops/stack.h>

#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "math/loss/cross_entropy.h"
#include "tensor/column_indices.h"
#include "tensor/device_context.h"

namespace fusewise::ops {
namespace {

// No defaults, so that no call that is meant for the reducing overload fits this one.
constexpr const char* kRowLossOptions =
    "*, int ignore_index, float label_smoothing, float? softcap, float z_loss";

// A checked call of any overload, or of the backward op.
struct LossCall {
  const Call& call;
  const Tensor& logits;
  const Tensor& target;
  Tensor class_weight;  // May be undefined.
  LossOptions<double> options;

  explicit LossCall(const Call& call)
      : call(call),
        logits(*call.tensor(call.op.position_of("logits"))),
        target(*call.tensor(call.op.position_of("target"))),
        class_weight(call.tensor_or_undefined(call.op.position_of("class_weight"))) {
    const Op& op = call.op;
    const int first = op.position_of("logits");
    check_dtypes(call);
    check_rank(call, first, 1);
    check_roles(call, logits.sym_sizes(), 0b111U << first, {.noun = "class"});
    options.weighted = class_weight.defined();
    options.ignore_index = call.args[op.inputs()].toInt();
    options.smoothing = call.args[op.position_of("label_smoothing")].toDouble();
    if (!(options.smoothing >= 0 && options.smoothing <= 1)) {
      fail(call, "label_smoothing is ", options.smoothing, ", but must be from 0 to 1");
    }
    options.z_loss = call.option(op.position_of("z_loss"), 0.0);
    if (!(options.z_loss >= 0 && options.z_loss <= 1e30)) {
      fail(call, "z_loss is ", options.z_loss, ", but must be from 0 to 1e30");
    }
    const c10::IValue& softcap = call.args[op.position_of("softcap")];
    options.caps = !softcap.isNone();
    if (!options.caps) return;
    options.softcap = softcap.toDouble();
    options.inverse_softcap = 1 / options.softcap;
    if (!(options.softcap >= 1e-30 && options.softcap <= 1e30)) {
      fail(call, "softcap is ", options.softcap, ", but must be from 1e-30 to 1e30, or None");
    }
  }

  [[nodiscard]] Tensor counts() const { return target.ne(options.ignore_index); }

  // Scaled so that the weights of the targets that count have a mean of 1.
  [[nodiscard]] Tensor normalised_weight() const {
    const c10::SymInt classes = logits.sym_size(-1);
    if (TORCH_STATICALLY_KNOWN_TRUE(classes.sym_eq(0))) return class_weight;
    const Tensor weight = class_weight.to(compute_dtype(logits));
    // The kernel reports a target that is no class.
    const Tensor index = target.clamp(at::Scalar(0), at::Scalar(classes - 1)).unsqueeze(-1);
    const Tensor counted = counts();
    const Tensor of_targets = at::where(counted, at::index(weight, {index}).squeeze(-1), 0);
    return weight.mul(counted.sum()).div(of_targets.sum());
  }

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

  // `result` is the logits' gradient in backward, and in forward the argmax or undefined.
  void run(const DeviceContext& context, Direction direction, const Tensor& row_loss,
           const Tensor& statistics, const Tensor& result) const {
    if (context.is_cpu() || logits.size(-1) == 0) check_targets();
    if (logits.numel() == 0) return;
    const Tensor readable =
        context.is_cpu() || logits.stride(-1) == 1 ? logits : logits.contiguous();
    const int64_t rank = logits.dim();
    LossPlan plan;
    plan.direction = direction;
    plan.loss_options = options;
    PlanBuilder builder(plan, logits.sizes(), row_major(rank), /*rows=*/true);
    builder.place(slot::kLogits, View::of(readable, rank));
    const auto per_row = [&](const Tensor& tensor) {
      View view = View::of(tensor, rank - 1);
      view.strides.push_back(0);
      return view;
    };
    const Tensor targets = context.on_device(target);
    const Tensor losses = context.on_device(row_loss);
    builder.place(slot::kTarget, per_row(targets));
    builder.place(slot::kRowLoss, per_row(losses));
    builder.place(slot::kStatistics, View::of(statistics, rank));
    const Tensor weight =
        options.weighted ? class_weight.to(statistics.scalar_type()).contiguous() : Tensor();
    const Tensor mean = options.weighted && options.smoothing != 0 ? weight.mean() : Tensor();
    builder.place(slot::kClassWeight,
                  options.weighted ? View::of(weight, rank) : View::constant(1, rank));
    if (mean.defined()) builder.place(slot::kMeanWeight, View::of(mean, rank));
    if (direction == Direction::Backward) {
      builder.place(slot::kLogitsGradient, View::to_write(result, rank));
    } else if (result.defined()) {
      builder.place(slot::kArgmax, per_row(result));
    }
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
        log_sum_(z_.sub(top_).logsumexp(-1, /*keepdim=*/true)) {
    if (!loss.options.weighted) return;
    const Tensor weight = loss.class_weight.to(z_.scalar_type());
    weight_ = TensorValue(weight);
    weights_ = {of_target(weight), TensorValue(weight.mean())};
  }

  [[nodiscard]] Tensors forward() const {
    const TensorValue total((TensorValue(z_) * weight_).tensor({}).sum(-1, /*keepdim=*/true));
    const Tensor losses =
        masked(softmax().loss(of_target(z_), total, per_class_, weights_, loss_.options));
    return {losses.squeeze(-1), at::stack({top_.squeeze(-1), log_sum_.detach().squeeze(-1)}, -1)};
  }

  [[nodiscard]] Tensor backward(const Tensor& grad) const {
    const TensorValue counted(at::where(counts_, grad, 0).unsqueeze(-1));
    const math::LossGradient gradient(softmax(), counted, per_class_, weights_, loss_.options);
    return masked(gradient.of<TensorMath>(TensorValue(logits_),
                                          TensorValue(is_target_.to(z_.scalar_type())), weight_,
                                          loss_.options))
        .to(loss_.logits.scalar_type());
  }

 private:
  [[nodiscard]] math::Softmax<TensorValue> softmax() const {
    return {TensorValue(top_), TensorValue(log_sum_)};
  }

  [[nodiscard]] TensorValue of_target(const Tensor& by_class) const {
    return TensorValue(at::where(is_target_, by_class, 0).sum(-1, /*keepdim=*/true));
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
  TensorValue weight_{1.0};
  math::RowWeights<TensorValue> weights_{weight_, weight_};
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
    loss.run(context, Direction::Backward, any_gradient(call).to(dtype),
             statistics.to(dtype).contiguous(), gradient);
    return {gradient};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const LossCall loss(call);
    return {TensorLoss(loss).backward(any_gradient(call))};
  }

 private:
  enum Input : int { kGrad, kLogits, kTarget, kWeight, kStatistics };

  static Declaration declare(const Declaration& forward) {
    Declaration backward =
        backward_declaration(forward,
                             {gradient_of(0, operands::kRowLoss), operands::kLogits,
                              operands::kTarget, operands::kClassWeight, operands::kStatistics},
                             kRowLossOptions, {operands::kLogits});
    backward.overload = "";
    backward.has_out = true;
    return backward;
  }
};

// Its results are the losses, the statistics, and the argmax if it declares a third.
class RowLosses final : public PublicOp {
 public:
  // All share the backward op of the one that is given no `owner`.
  explicit RowLosses(Declaration declaration, const RowLosses* owner = nullptr)
      : PublicOp(std::move(declaration)),
        own_backward_(owner ? nullptr : std::make_unique<LossBackward>(*this)),
        backward_(owner ? owner->backward_ : *own_backward_) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const LossCall loss(call);
    const ScalarType dtype = compute_dtype(loss.logits);
    Tensors made{context.empty(loss.target.sym_sizes(), dtype),
                 context.empty(with_last(loss.logits.sym_sizes(), 2), dtype)};
    if (has_argmax()) {
      if (!holds(loss.logits.sym_size(-1).sym_gt(0))) {
        fail(call, "logits has shape ", loss.logits.sym_sizes(), ", but must have a class");
      }
      made.push_back(context.empty(loss.target.sym_sizes(), at::kLong));
    }
    if (!context.computes()) return made;
    loss.run(context, Direction::Forward, made[0], made[1], has_argmax() ? made[2] : Tensor());
    if (loss.logits.size(-1) == 0) {  // Every row is ignored.
      for (const Tensor& result : made) result.zero_();
    }
    return made;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const LossCall loss(call);
    Tensors made = TensorLoss(loss).forward();
    if (has_argmax()) made.push_back(loss.logits.argmax(-1));
    return made;
  }

  // The inputs and the statistics.
  [[nodiscard]] InputMask saves(const Call& call, InputMask output_mask) const override {
    if (has_bit(output_mask, kWeight)) {
      fail(call, "class_weight is a tensor that needs a gradient, but must be a constant; ",
           "detach it");
    }
    return ((1U << inputs()) - 1) | 0b10U << inputs();
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask) const override {
    Tensors found(inputs());
    if (!grads[0].defined()) return found;
    Stack others = call.args.vec();
    if (inputs() == kWeight) {  // The plain overload.
      others.emplace(others.begin() + kWeight);
      others.emplace_back(0.0);
    }
    others.insert(others.begin() + kWeight + 1, results[1].detach());
    found[0] = backward_.dispatch(backward_arguments({grads[0]}, others, 1))[0];
    return found;
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override {
    return own_backward_ ? std::vector<Op*>{own_backward_.get()} : std::vector<Op*>{};
  }

 private:
  enum Input : int { kLogits, kTarget, kWeight };

  [[nodiscard]] bool has_argmax() const { return results() == 3; }

  std::unique_ptr<LossBackward> own_backward_;
  const LossBackward& backward_;
};

class CrossEntropy final : public PublicOp {
 public:
  explicit CrossEntropy(const Op& rows) : PublicOp(declare(rows.declaration())), rows_(rows) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext&) const override {
    return decompose(call);
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const int reduction = choice(call, kReduction, {"none", "sum", "mean"});
    Stack stack = call.args.vec();
    stack.erase(stack.begin() + kReduction);
    // A mean divides the weighted losses by the targets' weights, but the z-loss by their number.
    // A nested tensor has no sizes to check, and the other overload refuses it.
    if (reduction == kMean && call.tensor(kWeight) && !call.tensor(kLogits)->is_nested()) {
      stack[kWeight] = LossCall(call).normalised_weight();
    }
    Tensors made = rows_.dispatch(std::move(stack));
    made.erase(made.begin() + 1);
    if (reduction != kNone) made[0] = made[0].sum();
    if (reduction != kMean) return made;
    made[0] = made[0].div(call.tensor(kTarget)->ne(call.args[kIgnoreIndex].toInt()).sum());
    return made;
  }

 private:
  enum Argument : int { kLogits, kTarget, kWeight, kIgnoreIndex, kReduction };
  enum : int { kNone, kSum, kMean };

  static Declaration declare(Declaration rows) {
    rows.options =
        "int ignore_index=-100, str reduction=\"mean\", float label_smoothing=0.0, "
        "float? softcap=None, float z_loss=0.0";
    rows.results.erase(rows.results.begin() + 1);
    rows.composite = rows.last_input_by_keyword = true;
    rows.overload = "";
    return rows;
  }

  const Op& rows_;
};

}  // namespace

void add_loss_ops(Ops& ops) {
  const Declaration weighted{
      .name = "cross_entropy",
      .inputs = {operands::kLogits, operands::kTarget, operands::kClassWeight},
      .options = kRowLossOptions,
      .results = {operands::kRowLoss, operands::kStatistics},
      .reduction = kAlongRows,
      .overload = "weighted_rows"};
  Declaration with_argmax = weighted;
  with_argmax.name = "cross_entropy_argmax";
  with_argmax.results.push_back(operands::kArgmax);
  // Programs that release 0.2 exported may hold this one.
  Declaration plain = weighted;
  plain.inputs.pop_back();
  plain.options = "*, int ignore_index=-100, float label_smoothing=0.0, float? softcap=None";
  plain.overload = "rows";

  auto rows = std::make_unique<RowLosses>(weighted);
  auto argmax_rows = std::make_unique<RowLosses>(with_argmax, rows.get());
  ops.push_back(std::make_unique<CrossEntropy>(*rows));
  ops.push_back(std::make_unique<CrossEntropy>(*argmax_rows));
  ops.push_back(std::make_unique<RowLosses>(plain, rows.get()));
  ops.push_back(std::move(rows));
  ops.push_back(std::move(argmax_rows));
}

}  // namespace fusewise::ops
