// sigmoid_topk and softmax_topk. Their weights are a row formula of the chosen logits, or of all,
// and differentiate as that.
#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "ops/rowwise/row_call.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

constexpr const char* kWeightOptions = "bool normalize=True, float scale=1.0";

// How a call turns logits into weights.
struct Weighting {
  Scoring scoring;
  RowOptions<double> options;

  static Weighting of(const Call& call, const RowKeywords& keywords, bool softmax) {
    if (!softmax) return {Scoring::Sigmoid, keywords.read(call, {.eps = 1e-20, .sigmoid = true})};
    RowOptions<double> options = keywords.read(call, {});
    return {
        std::exchange(options.normalizes, true) ? Scoring::SoftmaxOfChosen : Scoring::SoftmaxOfAll,
        options};
  }

  // The weights from ATen's ops, or with `grad` the gradient of the logits.
  [[nodiscard]] Tensor decompose(const Tensor& logits, const Tensor& indices,
                                 const Tensor* grad = nullptr) const {
    const auto spread = [&](const Tensor& chosen) {
      return chosen.new_zeros_symint(logits.sym_sizes()).scatter(-1, indices, chosen);
    };
    const bool over_all = scoring == Scoring::SoftmaxOfAll;
    Tensor x = over_all ? logits : logits.gather(-1, indices);
    RowFormula formula = grad ? RowFormula::NormalizeSumBackward : RowFormula::NormalizeSum;
    if (scoring != Scoring::Sigmoid) {
      x = x.to(compute_dtype(x)).sub(logits.gather(-1, indices.narrow(-1, 0, 1)).detach());
      formula = grad ? RowFormula::NormalizeExpBackward : RowFormula::NormalizeExp;
    }
    RowCall row{formula, options, {x}, x.sym_size(-1)};
    if (grad) row.inputs.push_back(over_all ? spread(*grad) : *grad);
    const Tensor found = row.decompose()[0];
    if (!grad) return over_all ? found.gather(-1, indices) : found;
    return (over_all ? found : spread(found)).to(logits.scalar_type());
  }

  [[nodiscard]] RouterPlan plan(Direction direction, RouterSizes sizes) const {
    RouterPlan made;
    made.direction = direction;
    made.scoring = scoring;
    made.sizes = sizes;
    made.row_options = options;
    // Forward has the probabilities already.
    made.row_options.sigmoid &= direction == Direction::Backward;
    return made;
  }
};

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
  RouterBackward(const Op& forward, bool softmax)
      : Op(backward_declaration(
            forward.declaration(),
            {gradient_of(0, operands::kExpertWeights), operands::kLogits, operands::kExpertIndices},
            kWeightOptions, {operands::kLogits})),
        keywords_(*this),
        softmax_(softmax) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const Tensor& logits = check(call);
    const Tensor& indices = *call.tensor(kIndices);
    const Tensor gradient = context.empty(logits.sym_sizes(), logits.scalar_type());
    if (!context.computes()) return {gradient};
    RouterPlan plan = Weighting::of(call, keywords_, softmax_)
                          .plan(Direction::Backward, {.k = int(indices.size(-1))});
    route(context, plan, logits,
          {{slot::kLogitsGradient, gradient},
           {slot::kWeights, no_wider_than(logits, call.tensor(kGrad))},
           {slot::kIndices, indices}});
    return {gradient};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Tensor& logits = check(call);
    return {Weighting::of(call, keywords_, softmax_)
                .decompose(logits, *call.tensor(kIndices), call.tensor(kGrad))};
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
  bool softmax_;
};

Declaration router_declaration(bool softmax) {
  Declaration declaration{
      .name = softmax ? "softmax_topk" : "sigmoid_topk",
      .inputs = {operands::kLogits},
      .options =
          c10::str("*, int k, ", softmax ? "" : "int groups=1, int top_groups=1, ", kWeightOptions),
      .results = {operands::kExpertWeights, operands::kExpertIndices},
      .reduction = kAlongRows};
  if (!softmax) declaration.inputs.push_back(optional(operands::kBias));
  return declaration;
}

class Router final : public PublicOp {
 public:
  explicit Router(bool softmax)
      : PublicOp(router_declaration(softmax)),
        softmax_(softmax),
        bias_(position_of("bias")),
        groups_(position_of("groups")),
        top_groups_(position_of("top_groups")),
        keywords_(*this),
        backward_(*this, softmax) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const Tensor& logits = checked_logits(call, kLogits);
    check_roles(call, logits.sym_sizes(), ~1U, {.noun = "expert"});
    RouterPlan plan = Weighting::of(call, keywords_, softmax_)
                          .plan(Direction::Forward, checked_sizes(call, logits.sym_size(-1)));
    const Shape shape = with_last(logits.sym_sizes(), plan.sizes.k);
    Tensors made{context.empty(shape, compute_dtype(logits)), context.empty(shape, at::kLong)};
    if (context.computes()) {
      route(context, plan, logits,
            {{slot::kRouterBias, no_wider_than(logits, call.tensor(bias_))},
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
    const Stack others{call.args[kLogits], results[kIndices], call.args.end()[-2],
                       call.args.back()};
    found[kLogits] = backward_.dispatch(backward_arguments({grads[kWeights]}, others, 1))[0];
    return found;
  }

  [[nodiscard]] Tensors with_tangents(const Call& call,
                                      c10::function_ref<Tensors()> fused) const override {
    Tensors made = fused();
    take_tangent(
        made[kWeights],
        Weighting::of(call, keywords_, softmax_).decompose(*call.tensor(kLogits), made[kIndices]));
    return made;
  }

  [[nodiscard]] std::vector<Op*> backward_ops() override { return {&backward_}; }

 private:
  static constexpr int kLogits = 0;
  enum Result : int { kWeights, kIndices };

  [[nodiscard]] RouterSizes checked_sizes(const Call& call, const c10::SymInt& experts) const {
    const int64_t k = call.args[inputs()].toInt();
    const auto groups = call.option<int64_t>(groups_, 1);
    const auto top_groups = call.option<int64_t>(top_groups_, 1);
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
           softmax_ ? ", the number of experts" : ", the experts in the groups that stay");
    }
    return {int(k), int(groups), int(top_groups)};
  }

  bool softmax_;
  int bias_;
  int groups_;
  int top_groups_;
  RowKeywords keywords_;
  RouterBackward backward_;
};

}  // namespace

void add_router_ops(Ops& ops) {
  for (const bool softmax : {false, true}) ops.push_back(std::make_unique<Router>(softmax));
}

}  // namespace fusewise::ops
