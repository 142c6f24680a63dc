// The formulas that the row engines run: sums over a row, and then a result for each element.
//
//   kInputs, kOutputs
//   kWeighted                        whether the last input is a weight, of any dtype
//   kSumsColumns                     whether the last output is added up over the rows, not stored
//   kEarlyOutput                     an output that does not depend on the factors, or -1
//   hold<M>(x, options)              what is kept of an element between the two passes
//   terms(held, t)                   its share of each of the row's kSums sums
//   factors<M>(sums, per_column, options)
//                                    what the row's elements share; per_column is 1 / width
//   outputs(held, factors, options, y)
//
// Beyond common.h, V needs round_to(x, dtype).
#pragma once

#include <stdexcept>

#include "math/activations.h"
#include "math/options.h"

namespace fusewise::math {

template <class M, class V, class S>
FUSEWISE_INLINE V inverse_rms(V sum_of_squares, V per_column, const RowOptions<S>& options) {
  return M::rsqrt(fma(sum_of_squares, per_column, V(options.eps)));
}

template <class V, class S>
FUSEWISE_INLINE V normalised(V x, V inverse_rms, const RowOptions<S>& options) {
  return options.rounds_before_weight ? round_to(x * inverse_rms, options.dtype) : x * inverse_rms;
}

// From kAddends addends and a weight: y, and their sum h if there are several.
template <int kAddends>
struct RmsNorm {
  static constexpr int kInputs = kAddends + 1;
  static constexpr int kOutputs = kAddends > 1 ? 2 : 1;
  static constexpr int kSums = 1;
  static constexpr bool kWeighted = true;
  static constexpr bool kSumsColumns = false;
  static constexpr int kEarlyOutput = kAddends > 1 ? 1 : -1;

  template <class V>
  struct Held {
    V h;
    V weight;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    if constexpr (kAddends == 1) {
      return {x[0], x[1]};
    } else if constexpr (kAddends == 2) {
      return {round_to(x[0] + x[1], options.dtype), x[2]};
    } else {
      return {round_to(x[0] + x[1] + x[2], options.dtype), x[3]};
    }
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const Held<V>& held, V* t) {
    t[0] = held.h * held.h;
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE V factors(const V* sums, V per_column, const RowOptions<S>& options) {
    return inverse_rms<M>(sums[0], per_column, options);
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const V& r, const RowOptions<S>& options,
                                      V* y) {
    y[0] = normalised(held.h, r, options) * (held.weight + V(options.weight_offset));
    if constexpr (kAddends > 1) y[1] = held.h;
  }
};

// From h, the gradients of y and of h, and the weight: the gradients of h and of the weight.
struct RmsNormBackward {
  static constexpr int kInputs = 4;
  static constexpr int kOutputs = 2;
  static constexpr int kSums = 2;
  static constexpr bool kWeighted = true;
  static constexpr bool kSumsColumns = true;
  static constexpr int kEarlyOutput = -1;

  template <class V>
  struct Held {
    V h;
    V grad_y;
    V grad_h;
    V grad_n;
  };
  template <class V>
  struct Factors {
    V r;
    V projection;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    return {x[0], x[1], x[2], x[1] * (x[3] + V(options.weight_offset))};
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const Held<V>& held, V* t) {
    t[0] = held.h * held.h;
    t[1] = held.h * held.grad_n;
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE Factors<V> factors(const V* sums, V per_column,
                                            const RowOptions<S>& options) {
    const V r = inverse_rms<M>(sums[0], per_column, options);
    return {r, -(sums[1] * per_column * r * r)};
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Factors<V>& f,
                                      const RowOptions<S>& options, V* y) {
    y[0] = fma(f.r, fma(held.h, f.projection, held.grad_n), held.grad_h);
    y[1] = held.grad_y * normalised(held.h, f.r, options);
  }
};

// scale p / (sum of p + eps), where p is x or its sigmoid.
struct NormalizeSum {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kSums = 1;
  static constexpr bool kWeighted = false;
  static constexpr bool kSumsColumns = false;
  static constexpr int kEarlyOutput = -1;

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

// From x and the incoming gradient.
struct NormalizeSumBackward {
  static constexpr int kInputs = 2;
  static constexpr int kOutputs = 1;
  static constexpr int kSums = 2;
  static constexpr bool kWeighted = false;
  static constexpr bool kSumsColumns = false;
  static constexpr int kEarlyOutput = -1;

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

// Calls Visitor::visit<Formula>(args...).
template <class Visitor, class... Args>
auto visit_row_formula(RowFormula formula, Args&&... args) {
  switch (formula) {
    case RowFormula::RmsNorm:
      return Visitor::template visit<RmsNorm<1>>(args...);
    case RowFormula::AddRmsNorm:
      return Visitor::template visit<RmsNorm<2>>(args...);
    case RowFormula::AddTwoRmsNorm:
      return Visitor::template visit<RmsNorm<3>>(args...);
    case RowFormula::RmsNormBackward:
      return Visitor::template visit<RmsNormBackward>(args...);
    case RowFormula::NormalizeSum:
      return Visitor::template visit<NormalizeSum>(args...);
    case RowFormula::NormalizeSumBackward:
      return Visitor::template visit<NormalizeSumBackward>(args...);
  }
  throw std::logic_error("fusewise: no such row formula");
}

}  // namespace fusewise::math
