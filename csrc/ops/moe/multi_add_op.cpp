// multi_add. Its backward is that of a product of the terms and their weights.
#include "call/checks.h"
#include "dispatch/backward_op.h"
#include "tensor/device_context.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {
namespace {

// Removes the dimension of the terms, and returns its stride.
int64_t take_term_stride(View& view) {
  const int64_t stride = view.strides.end()[-2];
  view.strides.erase(view.strides.end() - 2);
  return stride;
}

// `weights` may be undefined.
void add_terms(const DeviceContext& context, const Tensor& x, const Tensor& weights,
               const Tensor& sum) {
  WeightedSumPlan plan;
  plan.terms = x.size(-2);
  View inputs[2] = {View::of(x, x.dim()), View::constant(1, x.dim())};
  if (weights.defined()) {
    inputs[1] = View::of(weights, weights.dim());
    inputs[1].strides.push_back(0);
  }
  PlanBuilder builder(plan, sum.sizes(), row_major(sum.dim()), /*rows=*/weights.defined());
  for (int n = 0; n < 2; ++n) {
    plan.term_stride[n] = take_term_stride(inputs[n]);
    builder.place(slot::kInput + n, inputs[n]);
  }
  builder.place(slot::kOutput, View::of(sum, sum.dim()));
  builder.coalesce_dimensions();
  context.engine().weighted_sum(plan, context.stream());
}

// Many terms are added as a tree, whose shape depends on their number alone.
void add_any_terms(const DeviceContext& context, const Tensor& x, const Tensor& weights,
                   const Tensor& sum) {
  const int64_t terms = x.size(-2);
  if (terms <= kMostTerms) return add_terms(context, x, weights, sum);
  constexpr int64_t kRun = kMostTerms / 2;
  Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  shape.end()[-2] = ceil_div(terms, kRun);
  const Tensor partials = context.empty(shape, compute_dtype({x, weights}));
  const auto add_runs = [&](int64_t first, int64_t count, int64_t length) {
    if (length == 0) return;
    const auto runs_of = [&](const Tensor& all, int64_t dim) {
      if (!all.defined()) return all;
      const Tensor some = all.narrow(dim, first * kRun, count * length);
      // Interleaved, so that neighbouring lanes read neighbouring terms.
      return some.unflatten(dim, {length, count}).transpose(dim - 1, dim);
    };
    add_terms(context, runs_of(x, -2), runs_of(weights, -1), partials.narrow(-2, first, count));
  };
  add_runs(0, terms / kRun, kRun);
  add_runs(terms / kRun, 1, terms % kRun);
  add_any_terms(context, partials, {}, sum);
}

class MultiAdd final : public PublicOp {
 public:
  explicit MultiAdd(const Op& mul_backward)
      : PublicOp({.name = "multi_add",
                  .inputs = {operands::kX, operands::kTermWeights},
                  .options = "",
                  .results = {kOut},
                  .reduction = {-2, /*keepdim=*/false}}),
        mul_backward_(mul_backward) {}

  [[nodiscard]] Tensors run(const Call& call, const DeviceContext& context) const override {
    const Tensor& x = checked_x(call);
    Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
    shape.erase(shape.end() - 2);
    const Tensor sum = context.empty(shape, x.scalar_type());
    if (!context.computes()) return {sum};
    if (x.numel() == 0) return {sum.zero_()};
    add_any_terms(context, x, call.tensor_or_undefined(kWeights), sum);
    return {sum};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Tensor& x = checked_x(call);
    const Tensor wide = x.to(compute_dtype(x));
    const Tensor* weights = call.tensor(kWeights);
    return {(weights ? wide.mul(weights->unsqueeze(-1)) : wide).sum(-2).to(x.scalar_type())};
  }

  // Each gradient reads the other input.
  [[nodiscard]] InputMask saves(const Call&, InputMask output_mask) const override {
    return InputMask(has_bit(output_mask, kTerms)) << kWeights |
           InputMask(has_bit(output_mask, kWeights)) << kTerms;
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors&, const Tensors& grads,
                                  InputMask output_mask) const override {
    const Tensor& x = *call.tensor(kTerms);
    const Tensor* weights = call.tensor(kWeights);
    const Tensor of_terms = grads[0].unsqueeze(-2).expand_symint(x.sym_sizes());
    if (!weights) return {of_terms, Tensor()};
    const Tensors found = mul_backward_.dispatch(backward_arguments(
        {of_terms}, {x, weights->unsqueeze(-1), /*out_dtype=*/c10::IValue()}, output_mask));
    return {has_bit(output_mask, kTerms) ? found[kTerms] : Tensor(),
            has_bit(output_mask, kWeights) ? found[kWeights].squeeze(-1) : Tensor()};
  }

 private:
  static constexpr int kTerms = 0;
  static constexpr int kWeights = 1;

  static const Tensor& checked_x(const Call& call) {
    check_dtypes(call);
    check_rank(call, kTerms, 2);
    check_roles(call, call.tensor(kTerms)->sym_sizes());
    return *call.tensor(kTerms);
  }

  const Op& mul_backward_;
};

}  // namespace

void add_multi_add_op(Ops& ops) {
  ops.push_back(std::make_unique<MultiAdd>(*find_op(ops, "mul").backward_ops().at(0)));
}

}  // namespace fusewise::ops
