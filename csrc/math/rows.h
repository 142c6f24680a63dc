// What the row engines ask of a formula: sums over a row, and then a result for each element.
// math/norms.h has examples. A formula derives from RowFormulaBase, and has
//
//   kInputs, kOutputs                 its operands (engine/roles.h). The first input is data. An
//                                     output that is PerColumn is added up over the rows.
//   kSums                             how many sums a row has
//   hold<M>(x, options)               what is kept of an element's inputs x between the two passes
//   terms(held, t)                    its term in each of the sums
//   factors<M>(sums, per_column, options)
//                                     what the row's elements share; per_column is 1 / width
//   outputs(held, factors, options, y)
//
// Beyond common.h, V needs round_to(x, dtype).
#pragma once

#include <bit>
#include <iterator>
#include <span>

#include "engine/roles.h"
#include "math/common.h"
#include "math/options.h"

namespace fusewise::math {

struct RowFormulaBase {
  // An output that stands for all of the data inputs and needs no sums, as a residual sum does; or
  // -1. An engine may store it in the first pass. Such a formula also has
  //
  //   early_output(held)              its value
  //   resume(early, x, options)       `held` again, from that value and x's other inputs
  static constexpr int kEarlyOutput = -1;

  // Calls body(options). A formula whose outputs() test a flag may branch on it here, once for all
  // of a thread's elements, and pass it on as a constant.
  template <class S, class Body>
  static FUSEWISE_INLINE void with_constant_flags(const RowOptions<S>& options, Body body) {
    body(options);
  }
};

// A bit for each operand that passes the test.
template <class Test>
constexpr unsigned operands_where(std::span<const OperandInfo> operands, Test test) {
  unsigned mask = 0;
  for (size_t i = 0; i < operands.size(); ++i) mask |= unsigned(test(operands[i])) << i;
  return mask;
}

// A formula's declaration as numbers, which device code can use.
template <class F>
struct RowTraits {
  static constexpr int kInputs = int(std::size(F::kInputs));
  static constexpr int kOutputs = int(std::size(F::kOutputs));
  static constexpr int kOperands = kInputs + kOutputs;

  static constexpr unsigned kDataInputs =
      operands_where(F::kInputs, [](OperandInfo input) { return is_data(input.role); });
  static constexpr unsigned kPerColumnInputs =
      operands_where(F::kInputs, [](OperandInfo input) { return input.role == Role::PerColumn; });
  static constexpr unsigned kGradientInputs =
      operands_where(F::kInputs, [](OperandInfo input) { return input.kind == Kind::Gradient; });
  static constexpr unsigned kStoredOutputs =
      operands_where(F::kOutputs, [](OperandInfo output) { return is_data(output.role); });

  static constexpr int kStored = std::popcount(kStoredOutputs);
  static constexpr int kColumnSums = kOutputs - kStored;
  // A backward formula is asked for only some of its outputs.
  static constexpr bool kOutputsMayBeAbsent = kGradientInputs != 0 && kOutputs > 1;

  static_assert((kDataInputs & 1) != 0, "a row formula's first input must be data");
  static_assert(std::popcount(kDataInputs | kPerColumnInputs) == kInputs,
                "the row engines read only data and per-column inputs");
  static_assert(kStoredOutputs == (1U << kStored) - 1, "column sums must be the last outputs");
  static_assert((kDataInputs &
                 operands_where(F::kInputs, [](OperandInfo in) { return in.absent != 0; })) == 0,
                "the row engines read absent data as 0");
};

}  // namespace fusewise::math
