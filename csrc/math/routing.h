// A router's weights, as formulas of rows.h.
#pragma once

#include "math/activations.h"
#include "math/rows.h"

namespace fusewise::math {

// scale p / (sum of p + eps), where p is x or its sigmoid.
struct NormalizeSum : RowFormulaBase {
  static constexpr OperandInfo kInputs[] = {{"x", Role::Data}};
  static constexpr OperandInfo kOutputs[] = {kOut};
  static constexpr int kSums = 1;

  template <class V>
  using Held = V;

  template <class M, class V, class S>
  static FUSEWISE_INLINE V hold(const V* x, const RowOptions<S>& options) {
    return options.sigmoid ? Sigmoid<M, V>::value(x[0], V(0)) : x[0];
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const V& p, V* t) {
    t[0] = p;
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE V factors(const V* sums, V, const RowOptions<S>& options) {
    return options.normalizes ? V(options.scale) / (sums[0] + V(options.eps)) : V(options.scale);
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const V& p, const V& factor, const RowOptions<S>&, V* y) {
    y[0] = p * factor;
  }
};

struct NormalizeSumBackward : RowFormulaBase {
  static constexpr OperandInfo kInputs[] = {{"x", Role::Data}, gradient_of(0)};
  static constexpr OperandInfo kOutputs[] = {kInputs[0]};
  static constexpr int kSums = 2;

  template <class V>
  struct Held {
    V p;
    V slope;
    V grad;
  };
  template <class V>
  struct Factors {
    V scale;
    V mean_grad;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    const V slope = options.sigmoid ? Sigmoid<M, V>::gradient(x[0], V(0), V(1)) : V(1);
    return {NormalizeSum::hold<M>(x, options), slope, x[1]};
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const Held<V>& held, V* t) {
    t[0] = held.p;
    t[1] = held.p * held.grad;
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE Factors<V> factors(const V* sums, V per_column,
                                            const RowOptions<S>& options) {
    return {NormalizeSum::factors<M>(sums, per_column, options),
            options.normalizes ? sums[1] / (sums[0] + V(options.eps)) : V(0)};
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Factors<V>& f,
                                      const RowOptions<S>&, V* y) {
    y[0] = (held.grad - f.mean_grad) * f.scale * held.slope;
  }
};

}  // namespace fusewise::math
