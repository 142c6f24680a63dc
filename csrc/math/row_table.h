// The table of row formulas. Each gets kernels for every device, dtype and layout from here.
#pragma once

#include <stdexcept>

#include "math/norms.h"
#include "math/routing.h"

// Name; formula.
// clang-format off
#define FUSEWISE_ROW_FORMULAS(ROW)                  \
  ROW(RmsNorm,              RmsNorm)                \
  ROW(AddRmsNorm,           AddRmsNorm<1>)          \
  ROW(AddTwoRmsNorm,        AddRmsNorm<2>)          \
  ROW(RmsNormBackward,      RmsNormBackward)        \
  ROW(NormalizeSum,         NormalizeSum)           \
  ROW(NormalizeSumBackward, NormalizeSumBackward)
// clang-format on

namespace fusewise {

#define FUSEWISE_ENUMERATOR(name, ...) name,
enum class RowFormula : uint8_t { FUSEWISE_ROW_FORMULAS(FUSEWISE_ENUMERATOR) };
#undef FUSEWISE_ENUMERATOR

// Calls Visitor::visit<Formula>(args...).
template <class Visitor, class... Args>
auto visit_row_formula(RowFormula formula, Args&&... args) {
#define FUSEWISE_CASE(name, Formula) \
  if (formula == RowFormula::name) return Visitor::template visit<math::Formula>(args...);
  FUSEWISE_ROW_FORMULAS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
  throw std::logic_error("fusewise: no such row formula");
}

}  // namespace fusewise
