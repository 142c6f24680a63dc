// RMSNorm over the channels of each position, as formulas of planes.h.
#pragma once

#include "math/planes/planes.h"

namespace fusewise::math {

struct ChannelSquares : PlaneFormulaBase {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 1;

  FUSEWISE_PLANE_APPLY { y[0] = x[0] * x[0]; }
};

struct ChannelNorm : ActivatingFormula {
  enum Input : int { kX, kSquares, kWeight, kBias, kInputs };

  template <class V>
  struct Steps {
    V r;
    V normalised;
    V argument;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Steps<V> steps(const V* x, const PlaneOptions<S>& options) {
    const V squares = clamp_min(x[kSquares], V(options.least_squares));
    const V r = M::rsqrt(fma(squares, V(options.per_channel), V(options.eps)));
    const V normalised = x[kX] * r;
    return {r, normalised, fma(normalised, x[kWeight], x[kBias])};
  }
  FUSEWISE_PLANE_APPLY { y[0] = act.value(steps<typename Act::Math>(x, options).argument); }
};

// Over the positions, the first two are the gradients of the weight and the bias. Over the
// channels, the third is what backward needs.
struct ChannelNormSums : GradientFormula {
  enum Input : int { kGrad = ChannelNorm::kInputs, kInputs };
  static constexpr int kSums = 3;

  FUSEWISE_PLANE_APPLY {
    const auto steps = ChannelNorm::steps<typename Act::Math>(x, options);
    y[1] = act.gradient(steps.argument, x[kGrad]);
    y[0] = y[1] * steps.normalised;
    y[2] = y[0] * x[ChannelNorm::kWeight];
  }
};

struct ChannelNormBackward : GradientFormula {
  enum Input : int { kGrad = ChannelNormSums::kGrad, kProjection, kInputs };

  FUSEWISE_PLANE_APPLY {
    const auto steps = ChannelNorm::steps<typename Act::Math>(x, options);
    const V grad = act.gradient(steps.argument, x[kGrad]);
    const V projection = select(x[ChannelNorm::kSquares] < V(options.least_squares), V(0),
                                x[kProjection] * V(options.per_channel));
    y[0] = steps.r * fma(steps.normalised, -projection, grad * x[ChannelNorm::kWeight]);
  }
};

}  // namespace fusewise::math
