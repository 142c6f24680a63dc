#include "ops/rowwise/row_call.h"

#include "call/checks.h"
#include "ops/rowwise/column_sums.h"
#include "tensor/keep.h"
#include "tensor/partial_sums.h"
#include "tensor/staged_outputs.h"

namespace fusewise::ops {
namespace {

// Returns the tensors that the plan points into.
Tensors place_inputs(const RowCall& call, const DeviceContext& context, PlanBuilder& builder,
                     int64_t rank) {
  const RowFormulaInfo formula = RowFormulaInfo::of(call.formula);
  Tensors readable;
  for (int n = 0; n < int(call.inputs.size()); ++n) {
    const Tensor& input = call.inputs[n];
    const Reads reads = formula.inputs[n].reads;
    if (reads == Reads::Drawn && holds_draw(input)) {
      builder.place(n, {View::of(input, 1).operand, c10::DimVector(rank, 0)});
    } else if (input.defined() && input.numel() > 0 && reads != Reads::Nothing) {
      readable.push_back(with_dense_rows(context, context.on_device(input)));
      builder.place(n, View::of(readable.back(), rank));
    } else {
      // Only -0 changes no sum, not even the sign of a zero.
      const double absent = formula.inputs[n].absent;
      builder.place(n, View::constant(absent == 0 ? -0.0 : absent, rank));
    }
  }
  return readable;
}

// A GPU does not hold a long row at once, so in place it would overwrite partners that it needs.
bool loses_partners(const RowPlan& plan, const Tensors& inputs, const Tensor& output) {
  const auto shares_memory = [&](const Tensor& input) {
    return input.defined() && input.const_data_ptr() == output.const_data_ptr();
  };
  return plan.pairs.columns > 0 && output.size(-1) > cuda::tuning::kLongestHeldRow &&
         std::ranges::any_of(inputs, shares_memory);
}

}  // namespace

c10::SymInt RowCall::paired_columns() const {
  const auto declared = RowFormulaInfo::of(formula).inputs;
  const auto found = std::ranges::find_if(declared, &OperandInfo::rotary);
  return found == declared.end() ? 0 : inputs[found - declared.begin()].sym_size(-1);
}

void RowCall::run(const DeviceContext& context, c10::IntArrayRef shape, const Order& order,
                  Tensors outputs) const {
  if (c10::multiply_integers(shape) == 0) {
    for (const Tensor& output : outputs) {
      if (output.defined() && output.numel() > 0) output.zero_();  // Column sums of no rows.
    }
    return;
  }
  const auto rank = int64_t(shape.size());
  const ColumnSums sums(context, *this, shape, outputs);
  RowPlan plan;
  plan.row_formula = formula;
  plan.row_options = options;
  plan.pairs = {paired_columns().expect_int(), interleaved};
  plan.fp8 = fp8;
  plan.first_output = int(inputs.size());
  plan.sum_slots = sums.summed() << plan.first_output;

  PlanBuilder builder(plan, shape, sums.ordered(order), /*rows=*/true);
  const Tensors readable = place_inputs(*this, context, builder, rank);
  StagedOutputs staged(context);
  for (int m = 0; m < int(outputs.size()); ++m) {
    if (!outputs[m].defined() || has_bit(sums.summed(), m)) continue;
    const Tensor written = staged.add(outputs[m], loses_partners(plan, inputs, outputs[m]));
    builder.place(plan.first_output + m, View::to_write(written, rank));
  }
  for (unsigned left = plan.sum_slots; left != 0; left &= left - 1) {
    builder.place(std::countr_zero(left), sums.partials(plan.precision));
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
  for (unsigned left = sums.summed(); left != 0; left &= left - 1) {
    const Tensor& result = outputs[std::countr_zero(left)];
    // To a sum over all rows, each group's partial sums are further slices.
    plan.operand[plan.first_output + std::countr_zero(left)] =
        buffers.add(result, plan.slices * plan.slice_elements() / result.numel());
  }
  engine.rows(plan, context.stream());
  if (plan.sum_slots != 0) buffers.reduce();
  staged.write_back();
  sums.add_up_terms();
}

RowKeywords::RowKeywords(const Op& op)
    : eps_(op.position_of("eps")),
      weight_(op.position_of("weight")),
      weight_offset_(op.position_of("weight_offset")),
      round_before_weight_(op.position_of("round_before_weight")),
      sigmoid_(op.position_of("sigmoid")),
      act_(op.position_of("act")),
      normalize_(op.position_of("normalize")),
      // LayerNorm's scale is a tensor.
      scale_(op.position_of("scale") < op.inputs() ? -1 : op.position_of("scale")) {}

RowOptions<double> RowKeywords::read(const Call& call, RowOptions<double> preset) const {
  const RowOptions<double> options{
      .eps = eps_ < 0 ? preset.eps : non_negative(call, eps_),
      .weight_offset = call.option(weight_offset_, preset.weight_offset),
      .scale = call.option(scale_, preset.scale),
      .dtype = preset.dtype,
      .rounds_before_weight = call.option(round_before_weight_, preset.rounds_before_weight),
      .sigmoid = act_ < 0 ? call.option(sigmoid_, preset.sigmoid)
                          : choice(call, act_, {"silu", "sigmoid"}) == 1,
      .normalizes = call.option(normalize_, preset.normalizes)};
  if (options.weight_offset != 0 && !call.tensor(weight_)) {
    fail(call, "weight_offset is ", options.weight_offset, ", but has no effect without a weight");
  }
  return options;
}

}  // namespace fusewise::ops
