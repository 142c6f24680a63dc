// The declarations of the row ops.
#include "math/row_table.h"

#include "ops/rowwise/row_op.h"

namespace fusewise::ops {

void add_row_ops(Ops& ops) {
  const std::string rms_options =
      "float eps=1e-06, float weight_offset=0.0, bool round_before_weight=False";
  const RowOpEntry entries[] = {
      {.name = "rms_norm",
       .options = rms_options,
       .forward = RowFormula::RmsNorm,
       .backward = RowFormula::RmsNormBackward},
      {.name = "add_rms_norm",
       .options = rms_options,
       .forward = RowFormula::AddTwoRmsNorm,
       .backward = RowFormula::RmsNormBackward,
       .without_last = RowFormula::AddRmsNorm,
       .after_adding = "rms_norm"},
      {.name = "normalize_sum",
       .options = "bool sigmoid=False, float eps=1e-20, float scale=1.0",
       .forward = RowFormula::NormalizeSum,
       .backward = RowFormula::NormalizeSumBackward,
       .has_out = false},
  };
  for (const RowOpEntry& entry : entries) ops.push_back(std::make_unique<RowOp>(entry, ops));
}

}  // namespace fusewise::ops
