// sigmoid_topk. Its weights are normalize_sum of the chosen logits, and differentiate as that.
#include "dispatch/backward_op.h"
#include "dispatch/checks.h"
#include "math/row_table.h"
#include "ops/rowwise/row_call.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

constexpr const char* kWeightOptions = "bool normalize=True, float scale=1.0";
// The options of normalize_sum for the chosen experts' probabilities, and for their logits.
constexpr RowOptions<double> kFromProbabilities{.eps = 1e-20};
constexpr RowOptions<double> kFromLogits{.eps = kFromProbabilities.eps, .sigmoid = true};

const Tensor& checked_logits(const Call& call, int position) {
  check_dtypes(call);
  check_rank(call, position, 1);
  const Tensor& logits = *call.tensor(position);
  const c10::SymInt experts = logits.sym_size(-1);
  if (!holds(experts.sym_ge(1)) || !holds(experts.sym_le(kMostExperts))) {
    fail(call, "logits has ", experts, " experts, but must have from 1 to ", kMostExperts);
  }
  return logits;
}

// `others` are the remaining operands, by slot.
void route(const DeviceContext& context, RouterPlan& plan, const Tensor& logits,
           std::initializer_list<std::pair<int, Tensor>> others) {
  if (logits.numel() == 0) return;
  PlanBuilder builder(plan, logits.sizes(), row_major(logits.dim()), /*rows=*/true);
  builder.place(slot::kLogits, View::of(logits, logits.dim()));
  for (const auto& [place, tensor] : others) {
    if (tensor.defined()) builder.place(place, View::of(tensor, logits.dim()));
  }
  builder.coalesce_dimensions();
  context.engine().route(plan, context.stream());
}

// The logits alone decide the precision, so a float64 operand beside others is narrowed.
Tensor no_wider_than(const Tensor& logits, const Tensor* tensor) {
  if (!tensor) return {};
  return tensor->scalar_type() == at::kDouble ? tensor->to(compute_dtype(logits)) : *tensor;
}

class RouterBackward final : public Op {
 public:
  explicit RouterBackward(const Op& forward)
      : Op(backward_declaration(
            forward.declaration(),
            {gradient_of(0, operands::kExpertWeights), operands::kLogits, operands::kExpertIndices},
            kWeightOptions, {operands::kLogits})),
        keywords_(*this) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const Tensor& logits = check(call);
    const Tensor& indices = *call.tensor(kIndices);
    const Tensor gradient = context.empty(logits.sym_sizes(), logits.scalar_type());
    if (!context.computes()) return {gradient};
    RouterPlan plan;
    plan.direction = Direction::Backward;
    plan.sizes.k = int(indices.size(-1));
    plan.row_options = keywords_.read(call, kFromLogits);
    route(context, plan, logits,
          {{slot::kLogitsGradient, gradient},
           {slot::kWeights, no_wider_than(logits, call.tensor(kGrad))},
           {slot::kIndices, indices}});
    return {gradient};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Tensor& logits = check(call);
    const Tensor& indices = *call.tensor(kIndices);
    const RowCall chosen{RowFormula::NormalizeSumBackward,
                         keywords_.read(call, kFromLogits),
                         {logits.gather(-1, indices), *call.tensor(kGrad)}};
    const Tensor gradient = chosen.decompose()[0].to(logits.scalar_type());
    return {gradient.new_zeros_symint(logits.sym_sizes()).scatter(-1, indices, gradient)};
  }

 private:
  enum Input : int { kGrad, kLogits, kIndices };

  // Returns the logits.
  [[nodiscard]] const Tensor& check(const Call& call) const {
    const Tensor& logits = checked_logits(call, kLogits);
    check_roles(call, logits.sym_sizes(), 1U << kIndices);
    check_shape(call, name_of(kGrad), any_gradient(call), call.tensor(kIndices)->sym_sizes());
    return logits;
  }

  RowKeywords keywords_;
};

class Router final : public PublicOp {
 public:
  Router()
      : PublicOp({.name = "sigmoid_topk",
                  .inputs = {operands::kLogits, optional(operands::kBias)},
                  .options = c10::str("*, int k, int groups=1, int top_groups=1, ", kWeightOptions),
                  .results = {operands::kExpertWeights, operands::kExpertIndices},
                  .reduction = kAlongRows}),
        keywords_(*this),
        backward_(*this) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const Tensor& logits = checked_logits(call, kLogits);
    check_roles(call, logits.sym_sizes(), 1U << kBias, {.noun = "expert"});
    RouterPlan plan;
    plan.sizes = checked_sizes(call, logits.sym_size(-1));
    plan.row_options = keywords_.read(call, kFromProbabilities);
    const Shape shape = with_last(logits.sym_sizes(), plan.sizes.k);
    Tensors made{context.empty(shape, compute_dtype(logits)), context.empty(shape, at::kLong)};
    if (context.computes()) {
      route(context, plan, logits,
            {{slot::kRouterBias, no_wider_than(logits, call.tensor(kBias))},
             {slot::kWeights, made[kWeights]},
             {slot::kIndices, made[kIndices]}});
    }
    return made;
  }

  [[nodiscard]] InputMask saves(const Call&, InputMask) const override {
    return 1U << kLogits | 1U << (inputs() + kIndices);
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors& results, const Tensors& grads,
                                  InputMask output_mask) const override {
    Tensors found(inputs());
    // The bias only chooses, so its gradient is zero; autograd reads an undefined one as that.
    if (!has_bit(output_mask, kLogits) || !grads[kWeights].defined()) return found;
    const Stack others{call.args[kLogits], results[kIndices], call.args[kNormalize],
                       call.args[kScale]};
    found[kLogits] = backward_.dispatch(backward_arguments({grads[kWeights]}, others, 1))[0];
    return found;
  }

  [[nodiscard]] Tensors with_tangents(const Call& call,
                                      c10::function_ref<Tensors()> fused) const override {
    Tensors made = fused();
    const RowCall chosen{RowFormula::NormalizeSum,
                         keywords_.read(call, kFromLogits),
                         {call.tensor(kLogits)->gather(-1, made[kIndices])}};
    take_tangent(made[kWeights], chosen.decompose()[0]);
    return made;
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override { return {&backward_}; }

 private:
  enum Argument : int { kLogits, kBias, kK, kGroups, kTopGroups, kNormalize, kScale };
  enum Result : int { kWeights, kIndices };

  static RouterSizes checked_sizes(const Call& call, const c10::SymInt& experts) {
    const int64_t k = call.args[kK].toInt();
    const int64_t groups = call.args[kGroups].toInt();
    const int64_t top_groups = call.args[kTopGroups].toInt();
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

  RowKeywords keywords_;
  RouterBackward backward_;
};

}  // namespace

void add_router_op(Ops& ops) { ops.push_back(std::make_unique<Router>()); }

}  // namespace fusewise::ops
