#include "dispatch/backward_op.h"
#include "dispatch/checks.h"
#include "ops/rowwise/row_call.h"

namespace fusewise::ops {
namespace {

// The op and its backward differ only in the gradient that comes before x.
RowCall parse(const Call& call) {
  const int x = call.op.inputs() - 1;
  const Tensor& input = *float_input(call, x);
  check_rank(call, x, 1);
  check_gradients(call, x, input.sym_sizes());
  const RowOptions<double> options{.eps = non_negative(call, x + 2),
                                   .scale = call.args[x + 3].toDouble(),
                                   .sigmoid = call.args[x + 1].toBool()};
  if (x == 0) return {RowFormula::NormalizeSum, options, {input}};
  return {RowFormula::NormalizeSumBackward,
          options,
          {input, any_gradient(call, call.args.slice(0, 1))}};
}

template <class Base>
class ShapedLikeX : public Base {
 public:
  using Base::Base;

  [[nodiscard]] Tensors run(const Call& call) const override {
    const DeviceContext context(call);
    const RowCall row = parse(call);
    const Tensor& x = row.inputs[0];
    const Order order = memory_order(&x, x.dim());
    Tensors results{
        context.empty(x.sym_sizes(), strides_like(&x, x.sym_sizes(), order), x.scalar_type())};
    if (context.computes()) row.run(context, x.sizes(), order, results);
    return results;
  }

  [[nodiscard]] Tensors decompose(const Call& call) const override {
    const RowCall row = parse(call);
    return {row.decompose()[0].to(row.inputs[0].scalar_type())};
  }
};

class NormalizeSum final : public ShapedLikeX<PublicOp> {
 public:
  NormalizeSum()
      : ShapedLikeX(
            {"normalize_sum", "Tensor x, *, bool sigmoid=False, float eps=1e-20, float scale=1.0"}),
        backward_(backward_signature(signature(), 1, signature().parameters, 1)) {}

  [[nodiscard]] InputMask saves(const Call&, InputMask) const override { return 1; }

  [[nodiscard]] Tensors gradients(const Call& call, const Tensors&, const Tensors& grads,
                                  InputMask output_mask) const override {
    return backward_.dispatch(backward_arguments(grads, call.args, output_mask));
  }

  [[nodiscard]] Op* backward_op() override { return &backward_; }

 private:
  ShapedLikeX<Op> backward_;
};

}  // namespace

void add_normalize_sum_op(Ops& ops) { ops.push_back(std::make_unique<NormalizeSum>()); }

}  // namespace fusewise::ops
