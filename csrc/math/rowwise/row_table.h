// The table of row formulas. Each gets kernels for every device, dtype and layout from here.
#pragma once

#include <stdexcept>

#include "math/moe/routing.h"
#include "math/rowwise/dropout_norm.h"
#include "math/rowwise/gated_norm.h"
#include "math/rowwise/layer_norm.h"
#include "math/rowwise/norms.h"
#include "math/rowwise/rotary.h"

// Name; formula. Each group is one file of cuda/rowwise/, so that they compile side by side.
// clang-format off
#define FUSEWISE_NORM_FORMULAS(ROW)                           \
  ROW(RmsNorm,                    RmsNorm)                    \
  ROW(AddRmsNorm,                 AddRmsNorm<1>)              \
  ROW(AddTwoRmsNorm,              AddRmsNorm<2>)              \
  ROW(RmsNormBackward,            RmsNormBackward)            \
  ROW(NormalizeSum,               NormalizeSum)               \
  ROW(NormalizeSumBackward,       NormalizeSumBackward)

#define FUSEWISE_LAYER_NORM_FORMULAS(ROW)                     \
  ROW(LayerNorm,                  LayerNorm<false>)           \
  ROW(ModulatedLayerNorm,         LayerNorm<true>)            \
  ROW(AddLayerNorm,               AddLayerNorm<false>)        \
  ROW(AddModulatedLayerNorm,      AddLayerNorm<true>)         \
  ROW(LayerNormBackward,          LayerNormBackward<false>)   \
  ROW(ModulatedLayerNormBackward, LayerNormBackward<true>)

#define FUSEWISE_DROPOUT_NORM_FORMULAS(ROW)                   \
  ROW(DropoutAddRmsNorm,          DropoutAddRmsNorm)          \
  ROW(DropoutAddLayerNorm,        DropoutAddLayerNorm)        \
  ROW(DropoutRmsNormBackward,     DropoutRmsNormBackward)     \
  ROW(DropoutLayerNormBackward,   DropoutLayerNormBackward)

#define FUSEWISE_GATED_NORM_FORMULAS(ROW)                     \
  ROW(NormThenGate,               GatedRmsNorm<false>)        \
  ROW(GateThenNorm,               GatedRmsNorm<true>)         \
  ROW(NormThenGateBackward,       GatedRmsNormBackward<false>)\
  ROW(GateThenNormBackward,       GatedRmsNormBackward<true>)

#define FUSEWISE_ROTARY_FORMULAS(ROW)                         \
  ROW(Rope,                       Rope)                       \
  ROW(RopeBackward,               RopeBackward)               \
  ROW(RmsNormRope,                RmsNormRope)                \
  ROW(RmsNormRopeBackward,        RmsNormRopeBackward)

#define FUSEWISE_CUDA_ROW_FORMULAS(ROW)                       \
  FUSEWISE_NORM_FORMULAS(ROW)                                 \
  FUSEWISE_LAYER_NORM_FORMULAS(ROW)                           \
  FUSEWISE_DROPOUT_NORM_FORMULAS(ROW)                         \
  FUSEWISE_GATED_NORM_FORMULAS(ROW)                           \
  FUSEWISE_ROTARY_FORMULAS(ROW)

// On a GPU, the router's own kernel runs the last two.
#define FUSEWISE_ROW_FORMULAS(ROW)                            \
  FUSEWISE_CUDA_ROW_FORMULAS(ROW)                             \
  ROW(NormalizeExp,               NormalizeExp)               \
  ROW(NormalizeExpBackward,       NormalizeExpBackward)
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
