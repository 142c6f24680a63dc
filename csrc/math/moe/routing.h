// A router's weights, as formulas of rows.h.
#pragma once

#include "math/rowwise/rows.h"

namespace fusewise::math {

// scale p / (sum of p + eps), where p is x or its sigmoid.
struct NormalizeSum : RowFormulaBase {
  static constexpr OperandInfo kInputs[] = {{"x", Role::Data}};
  static constexpr OperandInfo kOutputs[] = {kOut};
  static constexpr int kSums = 1;

  template <class V>
  using Held = V;
  // Their product is scale / (sum + eps), which itself may overflow where the results do not.
  template <class V>
  struct Factors {
    V inverse;
    V scale;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Logistic<V> logistic(V x, const RowOptions<S>& options) {
    return size_of(options.dtype) == 2 ? M::Cheaper::logistic(x, V(1)) : M::logistic(x, V(1));
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE V hold(const V* x, const RowOptions<S>& options) {
    return options.sigmoid ? logistic<M>(x[0], options).p : x[0];
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const V& p, V* t) {
    t[0] = p;
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE Factors<V> factors(const V* sums, V, const RowOptions<S>& options) {
    if (!options.normalizes) return {V(1), V(options.scale)};
    const V total = sums[0] + V(options.eps);
    // The inverse of a subnormal total would overflow, and that of a huge one be subnormal.
    const V shift = select(abs(total) < V(0x1p-120), V(0x1p24),
                           select(abs(total) > V(0x1p120), V(0x1p-24), V(1)));
    return {V(1) / (total * shift), V(options.scale) * shift};
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const V& p, const Factors<V>& f, const RowOptions<S>&, V* y) {
    y[0] = p * f.inverse * f.scale;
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
    NormalizeSum::Factors<V> forward;
    V mean_grad;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    if (!options.sigmoid) return {x[0], V(1), x[1]};
    const auto [p, q] = NormalizeSum::logistic<M>(x[0], options);
    return {p, p * q, x[1]};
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
    y[0] = (held.grad - f.mean_grad) * held.slope * f.forward.inverse * f.forward.scale;
  }
};

// The same of p = e^x, which is softmax. The router has taken the row's maximum off x.
struct NormalizeExp : NormalizeSum {
  template <class M, class V, class S>
  static FUSEWISE_INLINE V hold(const V* x, const RowOptions<S>&) {
    return M::exp_factor(x[0]);
  }
};

struct NormalizeExpBackward : NormalizeSumBackward {
  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    const V p = NormalizeExp::hold<M>(x, options);
    return {p, p, x[1]};
  }
};

}  // namespace fusewise::math
