// GroupNorm, as formulas of planes.h. Between its passes, engine/group_steps.h turns the sums into
// a few numbers for each channel of each sample, which hold the addend and the modulation too.
#pragma once

#include "math/planes/planes.h"

namespace fusewise::math {

// Of x and its pivot. A large mean would cancel the variance of x itself.
struct GroupMoments : PlaneFormulaBase {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 2;
  static constexpr bool kPivots = true;

  FUSEWISE_PLANE_APPLY {
    y[0] = x[0] - x[1];
    y[1] = y[0] * y[0];
  }
};

struct GroupNorm : ActivatingFormula {
  enum Input : int { kX, kCentre, kFactor, kOffset, kInputs };

  template <class V>
  static FUSEWISE_INLINE V argument(const V* x) {
    return fma(x[kX] - x[kCentre], x[kFactor], x[kOffset]);
  }
  FUSEWISE_PLANE_APPLY { y[0] = act.value(argument(x)); }
};

struct GroupNormSums : GradientFormula {
  enum Input : int { kGrad = GroupNorm::kInputs, kInputs };
  static constexpr int kSums = 3;

  FUSEWISE_PLANE_APPLY {
    y[0] = act.gradient(GroupNorm::argument(x), x[kGrad]);
    y[2] = x[GroupNorm::kX] - x[GroupNorm::kCentre];
    y[1] = y[0] * y[2];
  }
};

// What reaches x through the group's mean and variance is a line in x.
struct GroupNormBackward : GradientFormula {
  enum Input : int { kGrad = GroupNormSums::kGrad, kSlope, kIntercept, kInputs };

  FUSEWISE_PLANE_APPLY {
    V terms[GroupNormSums::kSums];
    GroupNormSums::apply(x, act, options, terms);
    y[0] = fma(terms[0], x[GroupNorm::kFactor], fma(terms[2], x[kSlope], x[kIntercept]));
  }
};

}  // namespace fusewise::math
