// Cross-entropy of one row of logits, and its gradient. The engines find the row's statistics.
#pragma once

#include "math/common/approximate.h"
#include "math/common/options.h"
#include "math/elementwise/activations.h"

namespace fusewise::math {

template <class M, class V, class S>
FUSEWISE_INLINE V capped(V logit, const LossOptions<S>& options) {
  if (!options.caps) return logit;
  return V(options.softcap) * M::tanh(logit * V(options.inverse_softcap));
}

// Of the classes, as far as one row needs them.
template <class V>
struct RowWeights {
  V of_target;
  V mean;
};

// The log of Σ e^z over the capped logits z is top + log_sum. The two stay apart, because their sum
// would round away much of log_sum.
template <class V>
struct Softmax {
  V top;
  V log_sum;

  [[nodiscard]] FUSEWISE_INLINE V log_probability(V z) const { return z - top - log_sum; }

  // `total` is Σ z, with each z times the weight of its class.
  template <class S>
  [[nodiscard]] FUSEWISE_INLINE V loss(V z_of_target, V total, V per_class,
                                       const RowWeights<V>& weights,
                                       const LossOptions<S>& options) const {
    V loss = -log_probability(z_of_target) * weights.of_target;
    if (options.smoothing != 0) {  // `total` may be infinite.
      const Softmax weighted{top * weights.mean, log_sum * weights.mean};
      const V uniform = -weighted.log_probability(total * per_class);
      loss = fma(V(1 - options.smoothing), loss, V(options.smoothing) * uniform);
    }
    if (options.z_loss == 0) return loss;
    return fma(V(options.z_loss) * (top + log_sum), top + log_sum, loss);
  }
};

// The gradient of one row's loss, whose own gradient is `grad`.
template <class V>
class LossGradient {
 public:
  template <class S>
  FUSEWISE_INLINE LossGradient(const Softmax<V>& softmax, V grad, V per_class,
                               const RowWeights<V>& weights, const LossOptions<S>& options)
      : softmax_(softmax),
        grad_(grad),
        of_target_(V(1 - options.smoothing) * weights.of_target),
        of_class_(V(options.smoothing) * per_class),
        of_probability_(options.weighted ? fma(V(options.smoothing), weights.mean, of_target_)
                                         : V(1)) {
    if (options.z_loss == 0) return;
    of_probability_ = fma(V(2 * options.z_loss), softmax.top + softmax.log_sum, of_probability_);
  }

  // `is_target` is 1 or 0, and `weight` is that of the logit's class.
  template <class M, class S>
  [[nodiscard]] FUSEWISE_INLINE V of(V logit, V is_target, V weight,
                                     const LossOptions<S>& options) const {
    const V p = M::exp_factor(softmax_.log_probability(capped<M>(logit, options)));
    const V wanted = fma(is_target, of_target_, of_class_ * weight);
    V of_z = (p * of_probability_ - wanted) * grad_;
    if (!options.caps) return of_z;
    return Tanh<M, V>::gradient(logit * V(options.inverse_softcap), V(0), of_z);
  }

 private:
  Softmax<V> softmax_;
  V grad_;
  V of_target_;
  V of_class_;
  V of_probability_;
};

// Among values that are offered in the order of their indices. As in torch, the first of equal ones
// wins, and NaN is the largest.
template <class S, class Index = int64_t>
struct Argmax {
  S largest;
  Index index;

  // Always inlined, unlike an implicit one, so that no two instruction sets share it.
  FUSEWISE_INLINE Argmax() : largest(S(-kInfinity)), index(0) {}

  FUSEWISE_INLINE void offer(S value, Index at) {
    if (!(value <= largest) && largest == largest) largest = value, index = at;
  }
};

}  // namespace fusewise::math
