// The declarations of the row ops.
#include "ops/rowwise/fp8_norm.h"

namespace fusewise::ops {
namespace {

// Switches to a formula whose inputs and outputs are the first ones of the call's.
void shorten(RowCall& row, Tensors& outputs, RowFormula formula) {
  const RowFormulaInfo info = RowFormulaInfo::of(formula);
  row.formula = formula;
  row.inputs.resize(info.inputs.size());
  outputs.resize(info.outputs.size());
}

void without_residual2(RowCall& row, Tensors& outputs) {
  if (row.formula == RowFormula::AddTwoRmsNorm && !row.inputs.back().defined()) {
    shorten(row, outputs, RowFormula::AddRmsNorm);
  }
}

// Few calls have both a weight or bias and a modulation. One of the two pairs needs fewer
// registers.
void with_one_affine_pair(RowCall& row, Tensors& outputs) {
  const bool backward = row.formula == RowFormula::ModulatedLayerNormBackward;
  Tensor* const affine = &row.inputs[index_named(RowFormulaInfo::of(row.formula).inputs, "weight")];
  Tensor* const modulation = row.inputs.end() - 2;
  if (modulation[0].defined() || modulation[1].defined()) {
    if (affine[0].defined() || affine[1].defined()) return;
    row.options.weight_offset = modulation[0].defined() ? 1 : 0;
    std::copy_n(modulation, 2, affine);
    if (backward) std::copy_n(outputs.end() - 2, 2, outputs.begin() + 1);
  }
  const bool adds = row.formula == RowFormula::AddModulatedLayerNorm;
  const RowFormula forward = adds ? RowFormula::AddLayerNorm : RowFormula::LayerNorm;
  shorten(row, outputs, backward ? RowFormula::LayerNormBackward : forward);
}

}  // namespace

void add_row_ops(Ops& ops) {
  const std::string rms_options =
      "float eps=1e-06, float weight_offset=0.0, bool round_before_weight=False";
  const RowOpEntry entries[] = {
      {.name = "rms_norm",
       .options = rms_options,
       .formulas = {RowFormula::RmsNorm, RowFormula::RmsNormBackward}},
      {.name = "add_rms_norm",
       .options = rms_options,
       .formulas = {RowFormula::AddTwoRmsNorm, RowFormula::RmsNormBackward},
       .simplify = without_residual2,
       .after_adding = "rms_norm"},
      {.name = "layer_norm",
       .options = "float eps=1e-05",
       .formulas = {RowFormula::ModulatedLayerNorm, RowFormula::ModulatedLayerNormBackward},
       .simplify = with_one_affine_pair},
      {.name = "add_layer_norm",
       .options = "float eps=1e-05",
       .formulas = {RowFormula::AddModulatedLayerNorm, RowFormula::ModulatedLayerNormBackward},
       .simplify = with_one_affine_pair,
       .after_adding = "layer_norm",
       .make = make_gated_add_op},
      {.name = "_dropout_add_rms_norm",
       .options = rms_options,
       .formulas = {RowFormula::DropoutAddRmsNorm, RowFormula::DropoutRmsNormBackward}},
      {.name = "_dropout_add_layer_norm",
       .options = "float eps=1e-05",
       .formulas = {RowFormula::DropoutAddLayerNorm, RowFormula::DropoutLayerNormBackward}},
      {.name = "gated_rms_norm",
       .options = "str act=\"silu\", bool gate_first=False, float eps=1e-06, "
                  "bool round_before_weight=False",
       .formulas = {RowFormula::NormThenGate, RowFormula::NormThenGateBackward},
       .flag = "gate_first",
       .with_flag = {RowFormula::GateThenNorm, RowFormula::GateThenNormBackward}},
      {.name = "rope",
       .options = "bool interleaved=False",
       .formulas = {RowFormula::Rope, RowFormula::RopeBackward},
       .make = make_rotary_op},
      {.name = "rms_norm_rope",
       .options = "bool interleaved=False, " + rms_options,
       .formulas = {RowFormula::RmsNormRope, RowFormula::RmsNormRopeBackward},
       .make = make_rotary_op},
      {.name = "normalize_sum",
       .options = "bool sigmoid=False, float eps=1e-20, float scale=1.0",
       .formulas = {RowFormula::NormalizeSum, RowFormula::NormalizeSumBackward},
       .has_out = false},
  };
  for (const RowOpEntry& entry : entries) {
    ops.push_back(entry.make ? entry.make(entry, ops) : std::make_unique<RowOp>(entry, ops));
  }
  for (const char* norm : {"rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"}) {
    ops.push_back(make_fp8_norm(dynamic_cast<const RowOp&>(find_op(ops, norm))));
  }
}

}  // namespace fusewise::ops
