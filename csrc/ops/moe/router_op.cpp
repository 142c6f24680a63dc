// sigmoid_topk. Its weights are normalize_sum of the chosen logits, and differentiate as that.
#include "dispatch/backward_op.h"
#include "dispatch/checks.h"
#include "ops/rowwise/row_call.h"

namespace fusewise::ops {
namespace {

constexpr double kRouterEps = 1e-20;

// From `normalize` and `scale`, which begin at `first`.
RowOptions<double> weight_options(const Call& call, int first, bool from_logits) {
  return {.eps = kRouterEps,
          .scale = call.args[first + 1].toDouble(),
          .sigmoid = from_logits,
          .normalizes = call.args[first].toBool()};
}

const Tensor& checked_logits(const Call& call, int position) {
  const Tensor& logits = *float_input(call, position);
  check_rank(call, position, 1);
  const c10::SymInt experts = logits.sym_size(-1);
  if (!holds(experts.sym_ge(1)) || !holds(experts.sym_le(kMostExperts))) {
    fail(call, "logits has ", experts, " experts, but must have from 1 to ", kMostExperts);
  }
  return logits;
}

// `tensors` go to the slots that kSlots lists.
void route(const DeviceContext& context, RouterPlan& plan, const std::array<Tensor, 5>& tensors) {
  const Tensor& logits = tensors[0];
  if (logits.numel() == 0) return;
  constexpr int kSlots[] = {slot::kLogits, slot::kRouterBias, slot::kLogitsGradient, slot::kWeights,
                            slot::kIndices};
  plan.precision = precision_of({logits});
  PlanBuilder builder(plan, logits.sizes(), row_major(logits.dim()), /*rows=*/true);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) builder.place(kSlots[i], View::of(tensors[i], logits.dim()));
  }
  builder.coalesce_dimensions();
  context.engine().route(plan, context.stream());
}

ScalarType weights_dtype(const Tensor& logits) {
  return c10::promoteTypes(logits.scalar_type(), at::kFloat);
}

// The kernels read a small operand in the precision of the logits, or a narrower one.
Tensor no_wider_than(const Tensor& logits, const Tensor* tensor) {
  if (!tensor) return {};
  return tensor->scalar_type() == at::kDouble ? tensor->to(weights_dtype(logits)) : *tensor;
}

class RouterBackward final : public Op {
 public:
  RouterBackward()
      : Op(backward_signature({"sigmoid_topk", ""}, 1,
                              "Tensor logits, Tensor indices, bool normalize, float scale", 1)) {}

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    check(call);
    const Tensor& logits = *call.tensor(1);
    const Tensor& indices = *call.tensor(2);
    const Tensor gradient = context.empty(logits.sym_sizes(), logits.scalar_type());
    if (!context.computes()) return {gradient};
    RouterPlan plan;
    plan.direction = Direction::Backward;
    plan.sizes.k = int(indices.size(-1));
    plan.row_options = weight_options(call, 3, true);
    route(context, plan,
          {logits, Tensor(), gradient, no_wider_than(logits, call.tensor(0)), indices});
    return {gradient};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    check(call);
    const Tensor& logits = *call.tensor(1);
    const Tensor& indices = *call.tensor(2);
    const RowCall chosen{RowFormula::NormalizeSumBackward,
                         weight_options(call, 3, true),
                         {logits.gather(-1, indices), *call.tensor(0)}};
    const Tensor gradient = chosen.decompose()[0].to(logits.scalar_type());
    return {gradient.new_zeros_symint(logits.sym_sizes()).scatter(-1, indices, gradient)};
  }

 private:
  static void check(const Call& call) {
    const Tensor& logits = checked_logits(call, 1);
    const Tensor& indices = *call.tensor(2);
    check_dtype(call, 2, at::kLong);
    check_rank(call, 2, 1);
    check_shape(
        call, "indices", indices,
        with_last(logits.sym_sizes(), indices.sym_size(-1).min(logits.sym_size(-1)).max(1)));
    any_gradient(call, call.args.slice(0, 1));
    check_gradients(call, 1, indices.sym_sizes());
  }
};

class Router final : public PublicOp {
 public:
  Router()
      : PublicOp({"sigmoid_topk",
                  "Tensor logits, Tensor? bias=None, *, int k, int groups=1, int top_groups=1, "
                  "bool normalize=True, float scale=1.0",
                  2}) {}

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    const Tensor& logits = checked_logits(call, 0);
    const Tensor* bias = float_input(call, 1);
    check_vector(call, 1, logits.sym_size(-1), "expert");
    RouterPlan plan;
    plan.sizes = checked_sizes(call, logits.sym_size(-1));
    plan.row_options = weight_options(call, kNormalize, false);
    const Shape shape = with_last(logits.sym_sizes(), plan.sizes.k);
    Tensors results{context.empty(shape, weights_dtype(logits)), context.empty(shape, at::kLong)};
    if (context.computes()) {
      route(context, plan, {logits, no_wider_than(logits, bias), Tensor(), results[0], results[1]});
    }
    return results;
  }

  // The logits and the indices.
  [[nodiscard]] InputMask saves(const Call&, InputMask) const override { return 0b1001; }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    Tensors found(2);
    // The bias only chooses, so its gradient is zero; autograd reads an undefined one as that.
    if (!has_bit(output_mask, 0) || !grads[0].defined()) return found;
    const Stack args{call.args[0], results[1], call.args[kNormalize], call.args[kNormalize + 1]};
    found[0] = backward_.dispatch(backward_arguments({grads[0]}, args, 1))[0];
    return found;
  }

  [[nodiscard]] Tensors with_tangents(const Call& call,
                                      c10::function_ref<Tensors()> fused) const override {
    Tensors results = fused();
    const RowCall chosen{RowFormula::NormalizeSum,
                         weight_options(call, kNormalize, true),
                         {call.tensor(0)->gather(-1, results[1])}};
    take_tangent(results[0], chosen.decompose()[0]);
    return results;
  }

  [[nodiscard]] Op* backward_op() override { return &backward_; }

 private:
  static constexpr int kNormalize = 5;

  static RouterSizes checked_sizes(const Call& call, const c10::SymInt& experts) {
    const int64_t k = call.args[2].toInt();
    const int64_t groups = call.args[3].toInt();
    const int64_t top_groups = call.args[4].toInt();
    if (groups < 1 || !holds((experts % groups).sym_eq(0))) {
      fail(call, "groups is ", groups, ", but must be positive and divide the ", experts,
           " experts");
    }
    if (top_groups < 1 || top_groups > groups) {
      fail(call, "top_groups is ", top_groups, ", but must be from 1 to groups, which is ", groups);
    }
    const c10::SymInt remaining = experts / groups * top_groups;
    if (k < 1 || !holds(remaining.sym_ge(k))) {
      fail(call, "k is ", k, ", but must be from 1 to ", remaining,
           ", the experts in the groups that stay");
    }
    return {int(k), int(groups), int(top_groups)};
  }

  RouterBackward backward_;
};

}  // namespace

void add_router_op(Ops& ops) { ops.push_back(std::make_unique<Router>()); }

}  // namespace fusewise::ops
