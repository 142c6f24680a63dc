// Cross-entropy of one row of logits, and its gradient. The engines find the row's statistics.
#pragma once

#include "math/common/options.h"
#include "math/elementwise/activations.h"

namespace fusewise::math {

template <class M, class V, class S>
FUSEWISE_INLINE V capped(V logit, const LossOptions<S>& options) {
  if (!options.caps) return logit;
  return V(options.softcap) * M::tanh(logit * V(options.inverse_softcap));
}

// The log of Σ e^z over the capped logits z is top + log_sum. The two stay apart, because their sum
// would round away much of log_sum.
template <class V>
struct Softmax {
  V top;
  V log_sum;

  [[nodiscard]] FUSEWISE_INLINE V log_probability(V z) const { return z - top - log_sum; }

  // `total` is Σ z.
  template <class S>
  [[nodiscard]] FUSEWISE_INLINE V loss(V z_of_target, V total, V per_class,
                                       const LossOptions<S>& options) const {
    V plain = -log_probability(z_of_target);
    if (options.smoothing == 0) return plain;  // `total` may be infinite.
    const V uniform = -log_probability(total * per_class);
    return fma(V(1 - options.smoothing), plain, V(options.smoothing) * uniform);
  }

  // `is_target` is 1 or 0.
  template <class M, class S>
  [[nodiscard]] FUSEWISE_INLINE V gradient(V logit, V is_target, V grad, V per_class,
                                           const LossOptions<S>& options) const {
    const V p = M::exp_factor(log_probability(capped<M>(logit, options)));
    const V wanted = fma(is_target, V(1 - options.smoothing), V(options.smoothing) * per_class);
    V of_z = (p - wanted) * grad;
    if (!options.caps) return of_z;
    return Tanh<M, V>::gradient(logit * V(options.inverse_softcap), V(0), of_z);
  }
};

}  // namespace fusewise::math
