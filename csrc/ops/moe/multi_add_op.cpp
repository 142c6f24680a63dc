#include "dispatch/backward_op.h"
#include "dispatch/checks.h"
#include "ops/rowwise/row_call.h"

namespace fusewise::ops {
namespace {

// Without the dimension of the terms, whose stride is returned.
int64_t take_term_stride(View& view) {
  const int64_t stride = view.strides.end()[-2];
  view.strides.erase(view.strides.end() - 2);
  return stride;
}

class MultiAdd final : public PublicOp {
 public:
  explicit MultiAdd(const Op& mul_backward)
      : PublicOp({"multi_add", "Tensor x, Tensor? weights=None"}), mul_backward_(mul_backward) {}

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    const Tensor& x = checked_x(call);
    Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
    shape.erase(shape.end() - 2);
    const Tensor sum = context.empty(shape, x.scalar_type());
    if (!context.computes()) return {sum};
    if (x.numel() == 0) return {sum.zero_()};

    WeightedSumPlan plan;
    plan.precision = precision_of({x, call.tensor_or_undefined(1)});
    plan.terms = x.size(-2);
    View inputs[2] = {View::of(x, x.dim()), View::constant(1, x.dim())};
    if (const Tensor* weights = call.tensor(1)) {
      inputs[1] = View::of(*weights, weights->dim());
      inputs[1].strides.push_back(0);
    }
    PlanBuilder builder(plan, sum.sizes(), row_major(sum.dim()), /*rows=*/true);
    for (int n = 0; n < 2; ++n) {
      plan.term_stride[n] = take_term_stride(inputs[n]);
      builder.place(slot::kInput + n, inputs[n]);
    }
    builder.place(slot::kOutput, View::of(sum, sum.dim()));
    builder.coalesce_dimensions();
    context.engine().weighted_sum(plan, context.stream());
    return {sum};
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const Tensor& x = checked_x(call);
    const Tensor wide = x.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
    const Tensor* weights = call.tensor(1);
    return {(weights ? wide.mul(weights->unsqueeze(-1)) : wide).sum(-2).to(x.scalar_type())};
  }

  // Each gradient reads the other input.
  [[nodiscard]] InputMask saves(const Call&, InputMask output_mask) const override {
    return (output_mask & 1) << 1 | output_mask >> 1;
  }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors&, const Tensors& grads,
                                  InputMask output_mask) const override {
    const Tensor& x = *call.tensor(0);
    const Tensor of_terms = grads[0].unsqueeze(-2).expand_symint(x.sym_sizes());
    if (!call.tensor(1)) return {of_terms, Tensor()};
    const Tensors found = mul_backward_.dispatch(backward_arguments(
        {of_terms}, {x, call.tensor(1)->unsqueeze(-1), c10::IValue()}, output_mask));
    return {has_bit(output_mask, 0) ? found[0] : Tensor(),
            has_bit(output_mask, 1) ? found[1].squeeze(-1) : Tensor()};
  }

 private:
  static const Tensor& checked_x(const Call& call) {
    const Tensor& x = *float_input(call, 0);
    check_rank(call, 0, 2);
    if (const Tensor* weights = float_input(call, 1)) {
      check_shape(call, "weights", *weights, x.sym_sizes().slice(0, x.dim() - 1));
    }
    return x;
  }

  const Op& mul_backward_;
};

}  // namespace

void add_multi_add_op(Ops& ops) {
  const auto mul =
      std::ranges::find_if(ops, [](const auto& op) { return op->signature().name == "mul"; });
  ops.push_back(std::make_unique<MultiAdd>(*(*mul)->backward_op()));
}

}  // namespace fusewise::ops
