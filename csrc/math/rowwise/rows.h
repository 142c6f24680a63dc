// What the row engines ask of a formula: sums over a row, and then a result for each element.
// math/rowwise/norms.h has examples. A formula derives from RowFormulaBase, and has
//
//   kInputs, kOutputs                 its operands (math/common/roles.h). The first input is data.
//                                     An output that is no data is added up over the rows.
//   kSums                             how many sums a row has; with none, terms() and factors() are
//                                     left out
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
#include <string_view>

#include "math/common/common.h"
#include "math/common/options.h"
#include "math/common/roles.h"

namespace fusewise::math {

// What a formula with kCentres knows of its row after the first round.
template <class V>
struct Centring {
  V mean;
  V width;
  V per_column;
};

struct NoFactors {};

struct RowFormulaBase {
  // Whether a first round finds the mean of `held.x`. terms() then takes it after `held`, and
  // factors() takes a Centring in place of per_column.
  static constexpr bool kCentres = false;

  // An output that stands for all of the data inputs and needs no sums, as a residual sum does; or
  // -1. An engine may store it in the first pass. Such a formula also has
  //
  //   early_output(held)              its value
  //   resume(early, x, options)       `held` again, from that value and x's other inputs
  static constexpr int kEarlyOutput = -1;

  // Whether the sums need only `held.x`, and resume() takes it. An engine that is short of
  // registers may then keep that alone, and read the inputs that are no data when it makes the
  // outputs.
  static constexpr bool kResumes = false;

  // Calls body(options). A formula whose outputs() test a flag may branch on it here, once for all
  // of a thread's elements, and pass it on as a constant.
  template <class S, class Body>
  static FUSEWISE_INLINE void with_constant_flags(const RowOptions<S>& options, Body body) {
    body(options);
  }
};

template <class F, class Held, class V>
FUSEWISE_INLINE void row_terms(const Held& held, const Centring<V>& row, V* t) {
  if constexpr (F::kCentres) {
    F::terms(held, row.mean, t);
  } else if constexpr (F::kSums > 0) {
    F::terms(held, t);
  }
}

template <class F, class M, class V, class S>
FUSEWISE_INLINE auto row_factors(const V* sums, const Centring<V>& row,
                                 const RowOptions<S>& options) {
  if constexpr (F::kCentres) {
    return F::template factors<M>(sums, row, options);
  } else if constexpr (F::kSums > 0) {
    return F::template factors<M>(sums, row.per_column, options);
  } else {
    return NoFactors{};
  }
}

// A bit for each operand that passes the test.
template <class Test>
constexpr unsigned operands_where(std::span<const OperandInfo> operands, Test test) {
  unsigned mask = 0;
  for (size_t i = 0; i < operands.size(); ++i) mask |= unsigned(test(operands[i])) << i;
  return mask;
}

constexpr unsigned operands_reading(std::span<const OperandInfo> operands, Reads reads) {
  return operands_where(operands, [=](OperandInfo operand) { return operand.reads == reads; });
}

// A hexadecimal digit for each input, from the right: the first input of the same name.
constexpr uint64_t first_namesakes(std::span<const OperandInfo> inputs) {
  uint64_t digits = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    size_t first = 0;
    while (std::string_view(inputs[first].name) != inputs[i].name) ++first;
    digits |= uint64_t{first} << 4 * i;
  }
  return digits;
}

// A formula's declaration as numbers, which device code can use.
template <class F>
struct RowTraits {
  static constexpr int kInputs = int(std::size(F::kInputs));
  static constexpr int kOutputs = int(std::size(F::kOutputs));
  static constexpr int kOperands = kInputs + kOutputs;

  static constexpr unsigned kDataInputs =
      operands_where(F::kInputs, [](OperandInfo input) { return is_data(input.role); });
  static constexpr unsigned kOwnData = kDataInputs & operands_reading(F::kInputs, Reads::Own);
  static constexpr unsigned kPartnerInputs = operands_reading(F::kInputs, Reads::Partner);
  static constexpr unsigned kSignInputs = operands_reading(F::kInputs, Reads::PairSign);
  static constexpr unsigned kDrawnInputs = operands_reading(F::kInputs, Reads::Drawn);
  static constexpr int kDrawnInput = std::countr_zero(kDrawnInputs);
  static constexpr unsigned kUnloadedInputs =
      kDrawnInputs | operands_reading(F::kInputs, Reads::Nothing);
  static constexpr unsigned kRotaryInputs =
      operands_where(F::kInputs, [](OperandInfo input) { return input.rotary; });
  static constexpr uint64_t kFirstNamesakes = first_namesakes(F::kInputs);
  static constexpr unsigned kGradientInputs =
      operands_where(F::kInputs, [](OperandInfo input) { return input.kind == Kind::Gradient; });
  static constexpr unsigned kStoredOutputs =
      operands_where(F::kOutputs, [](OperandInfo output) { return is_data(output.role); });
  // These are stored too, and not added up, where they have the data's shape.
  static constexpr unsigned kBroadcastOutputs = operands_where(
      F::kOutputs, [](OperandInfo output) { return output.role == Role::BroadcastTo; });

  static constexpr int kSumPlaces = F::kSums > 0 ? F::kSums : 1;  // For the size of an array.
  static constexpr int kStored = std::popcount(kStoredOutputs);
  static constexpr int kColumnSums = kOutputs - kStored;
  // A backward formula is asked for only some of its outputs.
  static constexpr bool kOutputsMayBeAbsent = kGradientInputs != 0 && kOutputs > 1;

  static_assert((kDataInputs & 1) != 0, "a row formula's first input must be data");
  static_assert(operands_where(F::kInputs,
                               [](OperandInfo in) { return in.role > Role::PerColumn; }) == 0,
                "the row engines read only inputs that broadcast to the data");
  static_assert(kStoredOutputs == (1U << kStored) - 1, "column sums must be the last outputs");
  static_assert((kDataInputs &
                 operands_where(F::kInputs, [](OperandInfo in) { return in.absent != 0; })) == 0,
                "the row engines read absent data as 0");
};

}  // namespace fusewise::math
