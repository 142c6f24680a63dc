// RMSNorm with a gate after it, or with kGateFirst before it, as formulas of rows.h.
#pragma once

#include "math/elementwise/activations.h"
#include "math/rowwise/norms.h"

namespace fusewise::math {

// silu or sigmoid, and its derivative.
template <class V>
struct NormGate {
  V value;
  V slope;

  template <class M, class S>
  static FUSEWISE_INLINE NormGate of(V x, const RowOptions<S>& options) {
    return size_of(options.dtype) == 2 ? with<typename M::Cheaper>(x, options.sigmoid)
                                       : with<M>(x, options.sigmoid);
  }

  template <class M>
  static FUSEWISE_INLINE NormGate with(V x, bool sigmoid) {
    const V one(1);
    if (sigmoid) return {Sigmoid<M, V>::value(x, one), Sigmoid<M, V>::gradient(x, one, one)};
    return {Swish<M, V>::value(x, one), Swish<M, V>::gradient(x, one, one)};
  }
};

template <bool kGateFirst>
struct GatedRmsNorm : RmsNorm {
  static constexpr OperandInfo kInputs[] = {{"x", Role::Data}, {"gate", Role::Data}, kNormWeight};

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    const V gate = NormGate<V>::template of<M>(x[1], options).value;
    return kGateFirst ? Held<V>{x[0] * gate, x[2]} : Held<V>{x[0], x[2] * gate};
  }
};

template <bool kGateFirst>
struct GatedRmsNormBackward : RmsNormBackward {
  static constexpr OperandInfo kInputs[] = {
      {"x", Role::Data}, {"gate", Role::Data}, gradient_of(0), kNormWeight};
  static constexpr OperandInfo kOutputs[] = {kInputs[0], kInputs[1], kNormWeight};

  template <class V>
  struct Held : RmsNormBackward::Held<V> {
    V gate;
    V slope;  // Times the gate's cofactor, as far as that is known before the sums.
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    const auto [gate, slope] = NormGate<V>::template of<M>(x[1], options);
    if constexpr (kGateFirst) {
      return {{x[0] * gate, x[2], V(0), x[2] * x[3]}, gate, slope * x[0]};
    } else {
      const V grad = x[2] * gate;
      return {{x[0], grad, V(0), grad * x[3]}, gate, slope * (x[2] * x[3])};
    }
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Factors<V>& f,
                                      const RowOptions<S>& options, V* y) {
    V of_norm[2];
    RmsNormBackward::outputs(held, f, options, of_norm);
    y[0] = kGateFirst ? of_norm[0] * held.gate : of_norm[0];
    y[1] = held.slope * (kGateFirst ? of_norm[0] : normalised(held.x, f.r, options));
    y[2] = of_norm[1];
  }
};

}  // namespace fusewise::math
