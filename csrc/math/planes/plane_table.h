// The table of plane formulas.
#pragma once

#include "math/planes/channel_norm.h"
#include "math/planes/group_norm.h"

namespace fusewise {
namespace math {

// keep act(x) + addend, where `keep` is 0 or 1 / (1 - p).
struct Dropout : ActivatingFormula {
  enum Input : int { kX, kDrawn, kAddend, kInputs };

  FUSEWISE_PLANE_APPLY { y[0] = fma(x[kDrawn], act.value(x[kX]), x[kAddend]); }
};

struct DropoutBackward : GradientFormula {
  enum Input : int { kX, kDrawn, kGrad, kInputs };

  FUSEWISE_PLANE_APPLY { y[0] = act.gradient(x[kX], x[kDrawn] * x[kGrad]); }
};

// An operation of arithmetic.h, for inputs that lie across its result.
template <class Operation>
struct Across : PlaneFormulaBase {
  static constexpr int kInputs = Arithmetic<Operation>::kArity;

  FUSEWISE_PLANE_APPLY { y[0] = Operation::value(x, V(options.parameter)); }
};

}  // namespace math

// clang-format off
#define FUSEWISE_IMAGE_FORMULAS(ROW)              \
  ROW(GroupMoments,        GroupMoments)          \
  ROW(GroupNorm,           GroupNorm)             \
  ROW(GroupNormSums,       GroupNormSums)         \
  ROW(GroupNormBackward,   GroupNormBackward)     \
  ROW(ChannelSquares,      ChannelSquares)        \
  ROW(ChannelNorm,         ChannelNorm)           \
  ROW(ChannelNormSums,     ChannelNormSums)       \
  ROW(ChannelNormBackward, ChannelNormBackward)

#define FUSEWISE_CPU_PLANE_FORMULAS(ROW)          \
  FUSEWISE_IMAGE_FORMULAS(ROW)                    \
  ROW(Dropout,             Dropout)               \
  ROW(DropoutBackward,     DropoutBackward)

// A GPU's map engine hands these over.
#define FUSEWISE_PLANE_FORMULAS(ROW)              \
  FUSEWISE_CPU_PLANE_FORMULAS(ROW)                \
  ROW(Add,                 Across<math::Add>)     \
  ROW(Add3,                Across<math::Add3>)    \
  ROW(Mul,                 Across<math::Mul>)     \
  ROW(Addcmul,             Across<math::Addcmul>)
// clang-format on

#define FUSEWISE_ENUMERATOR(name, ...) name,
enum class PlaneFormula : uint8_t { FUSEWISE_PLANE_FORMULAS(FUSEWISE_ENUMERATOR) };
#undef FUSEWISE_ENUMERATOR

}  // namespace fusewise
