#include "ops/rowwise/row_call.h"

#include "tensor/tensor_value.h"

#include "math/rows.h"

namespace fusewise::ops {
namespace {

struct Decompose {
  template <class F>
  static Tensors visit(const RowCall& call) {
    const ScalarType dtype =
        precision_of({call.inputs}) == Precision::Double ? at::kDouble : at::kFloat;
    std::array<TensorValue, F::kInputs> x;
    for (int n = 0; n < F::kInputs; ++n) {
      x[n] = call.inputs[n].defined() ? TensorValue(call.inputs[n].to(dtype))
                                      : TensorValue(n == call.weight ? 1.0 : 0.0);
    }
    const Tensor like = x[0].tensor({});
    const auto held = F::template hold<TensorMath>(x.data(), call.options);
    std::array<TensorValue, F::kSums> sums;
    F::terms(held, sums.data());
    const TensorValue per_column(like.new_full({}, sums[0].tensor(like).sym_size(-1)).reciprocal());
    for (TensorValue& sum : sums) sum = TensorValue(sum.tensor(like).sum(-1, /*keepdim=*/true));

    std::array<TensorValue, F::kOutputs> y;
    F::outputs(held, F::template factors<TensorMath>(sums.data(), per_column, call.options),
               call.options, y.data());
    Tensors outputs;
    for (const TensorValue& output : y) outputs.push_back(output.tensor(like));
    return outputs;
  }
};

}  // namespace

Precision precision_of(std::initializer_list<c10::ArrayRef<Tensor>> lists) {
  for (const c10::ArrayRef<Tensor> tensors : lists) {
    for (const Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.scalar_type() == at::kDouble) return Precision::Double;
    }
  }
  return Precision::Full;
}

void RowCall::run(const DeviceContext& context, c10::IntArrayRef shape, const Order& order,
                  const Tensors& outputs, const Tensor& column_sums) const {
  if (c10::multiply_integers(shape) == 0) {
    if (column_sums.defined()) column_sums.zero_();
    return;
  }
  const auto rank = int64_t(shape.size());
  RowPlan plan;
  plan.row_formula = formula;
  plan.row_options = options;
  plan.precision = precision_of({inputs, outputs});
  PlanBuilder builder(plan, shape, order, /*rows=*/true);
  for (int m = 0; m < int(outputs.size()); ++m) {
    if (outputs[m].defined()) builder.place(slot::kOutput + m, View::to_write(outputs[m], rank));
  }
  for (int n = 0; n < int(inputs.size()); ++n) {
    builder.place(slot::kInput + n, inputs[n].defined()
                                        ? View::of(inputs[n], rank)
                                        : View::constant(n == weight ? 1 : -0.0, rank));
  }
  builder.coalesce_dimensions();
  const Engine& engine = context.engine();
  if (!column_sums.defined()) return engine.rows(plan, context.stream());

  plan.slices = engine.row_slices(plan);
  const Tensor partials =
      context.empty({c10::SymInt(plan.slices * shape.back())},
                    plan.precision == Precision::Double ? at::kDouble : at::kFloat);
  plan.operand[slot::kSum] = View::of(partials, 1).operand;
  engine.rows(plan, context.stream());
  const PartialSums total{plan.operand[slot::kSum].data, plan.slices, shape.back(),
                          View::of(column_sums, 1).operand};
  engine.reduce_partials({&total, 1}, plan.precision, context.stream());
}

Tensors RowCall::decompose() const { return math::visit_row_formula<Decompose>(formula, *this); }

}  // namespace fusewise::ops
