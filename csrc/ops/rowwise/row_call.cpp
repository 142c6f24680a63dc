#include "ops/rowwise/row_call.h"

#include "tensor/tensor_value.h"

#include "dispatch/checks.h"
#include "math/row_table.h"
#include "tensor/partial_sums.h"
#include "tensor/staged_outputs.h"

namespace fusewise::ops {
namespace {

struct RowFormulaInfoOf {
  template <class F>
  static RowFormulaInfo visit() {
    static_assert(math::RowTraits<F>::kOperands <= slot::kCount, "a plan has too few slots");
    static_assert(math::RowTraits<F>::kColumnSums <= kMostSums, "a plan has too few sums");
    return {F::kInputs, F::kOutputs, F::kEarlyOutput};
  }
};

struct DecomposeRows {
  template <class F>
  static Tensors visit(const RowCall& call) {
    using Traits = math::RowTraits<F>;
    const ScalarType dtype = compute_dtype(call.inputs);
    std::array<TensorValue, Traits::kInputs> x;
    for (int n = 0; n < Traits::kInputs; ++n) {
      x[n] = call.inputs[n].defined() ? TensorValue(call.inputs[n].to(dtype))
                                      : TensorValue(F::kInputs[n].absent);
    }
    const Tensor like = x[0].tensor({});
    const auto held = F::template hold<TensorMath>(x.data(), call.options);
    std::array<TensorValue, F::kSums> sums;
    F::terms(held, sums.data());
    const TensorValue per_column(like.new_full({}, sums[0].tensor(like).sym_size(-1)).reciprocal());
    for (TensorValue& sum : sums) sum = TensorValue(sum.tensor(like).sum(-1, /*keepdim=*/true));

    std::array<TensorValue, Traits::kOutputs> y;
    F::outputs(held, F::template factors<TensorMath>(sums.data(), per_column, call.options),
               call.options, y.data());
    Tensors outputs;
    for (const TensorValue& output : y) outputs.push_back(output.tensor(like));
    return outputs;
  }
};

}  // namespace

RowFormulaInfo RowFormulaInfo::of(RowFormula formula) {
  return visit_row_formula<RowFormulaInfoOf>(formula);
}

void RowCall::run(const DeviceContext& context, c10::IntArrayRef shape, const Order& order,
                  const Tensors& outputs) const {
  if (c10::multiply_integers(shape) == 0) {
    for (const Tensor& output : outputs) {
      if (output.defined() && output.numel() > 0) output.zero_();  // Column sums of no rows.
    }
    return;
  }
  const RowFormulaInfo info = RowFormulaInfo::of(formula);
  const auto rank = int64_t(shape.size());
  const int first_output = int(inputs.size());
  RowPlan plan;
  plan.row_formula = formula;
  plan.row_options = options;
  plan.first_output = first_output;
  PlanBuilder builder(plan, shape, order, /*rows=*/true);
  StagedOutputs staged(context);
  for (int m = 0; m < int(outputs.size()); ++m) {
    if (!outputs[m].defined()) continue;
    if (is_data(info.outputs[m].role)) {
      builder.place(first_output + m, View::to_write(staged.add(outputs[m]), rank));
    } else {
      plan.sum_slots |= 1U << (first_output + m);
    }
  }
  Tensors readable;
  for (int n = 0; n < first_output; ++n) {
    if (inputs[n].defined()) {
      builder.place(n, View::of(readable.emplace_back(context.on_device(inputs[n])), rank));
    } else {
      // Only -0 changes no sum, not even the sign of a zero.
      const double absent = info.inputs[n].absent;
      builder.place(n, View::constant(absent == 0 ? -0.0 : absent, rank));
    }
  }
  builder.coalesce_dimensions();
  const Engine& engine = context.engine();
  Tensor scratch;
  if (const int64_t bytes = engine.row_scratch_bytes(plan); bytes > 0) {
    scratch = context.empty({c10::SymInt(bytes)}, at::kByte);
    plan.scratch = static_cast<char*>(scratch.mutable_data_ptr());
  }
  if (plan.sum_slots != 0) plan.slices = engine.row_slices(plan);
  PartialSumBuffers buffers(context, plan.precision);
  for (int s = first_output; s < slot::kCount; ++s) {
    if (!has_bit(plan.sum_slots, s)) continue;
    plan.operand[s] = buffers.add(outputs[s - first_output], plan.slices);
  }
  engine.rows(plan, context.stream());
  if (plan.sum_slots != 0) buffers.reduce();
  staged.write_back();
}

Tensors RowCall::decompose() const { return visit_row_formula<DecomposeRows>(formula, *this); }

RowKeywords::RowKeywords(const Op& op)
    : eps_(op.position_of("eps")),
      weight_(op.position_of("weight")),
      weight_offset_(op.position_of("weight_offset")),
      round_before_weight_(op.position_of("round_before_weight")),
      sigmoid_(op.position_of("sigmoid")),
      normalize_(op.position_of("normalize")),
      scale_(op.position_of("scale")) {}

RowOptions<double> RowKeywords::read(const Call& call, RowOptions<double> preset) const {
  const RowOptions<double> options{
      .eps = eps_ < 0 ? preset.eps : non_negative(call, eps_),
      .weight_offset = call.option(weight_offset_, preset.weight_offset),
      .scale = call.option(scale_, preset.scale),
      .dtype = preset.dtype,
      .rounds_before_weight = call.option(round_before_weight_, preset.rounds_before_weight),
      .sigmoid = call.option(sigmoid_, preset.sigmoid),
      .normalizes = call.option(normalize_, preset.normalizes)};
  if (options.weight_offset != 0 && !call.tensor(weight_)) {
    fail(call, "weight_offset is ", options.weight_offset, ", but has no effect without a weight");
  }
  return options;
}

}  // namespace fusewise::ops
