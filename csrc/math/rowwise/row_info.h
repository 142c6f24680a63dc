// What a row formula declares, for host code that knows it only at run time.
#pragma once

#include "math/common/scalar.h"

#include "math/rowwise/row_table.h"

namespace fusewise {

struct RowFormulaInfo {
  std::span<const OperandInfo> inputs;
  std::span<const OperandInfo> outputs;
  int early_output;

  static RowFormulaInfo of(RowFormula formula) {
    return visit_row_formula<RowFormulaInfo>(formula);
  }

  template <class F>
  static RowFormulaInfo visit() {
    return {F::kInputs, F::kOutputs, F::kEarlyOutput};
  }
};

}  // namespace fusewise
