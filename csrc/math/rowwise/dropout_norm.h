// A dropout before an add and a norm, as formulas of rows.h.
#pragma once

#include "math/rowwise/layer_norm.h"

namespace fusewise::math {

// See tensor/keep.h.
constexpr OperandInfo kKeep{
    .name = "keep", .role = Role::BroadcastTo, .dtypes = Dtypes::Any, .reads = Reads::Drawn};

// add_layer_norm, with that for its gate.
struct DropoutAddLayerNorm : AddLayerNorm<false> {
  static constexpr OperandInfo kInputs[] = {
      {"x", Role::Data}, {"residual", Role::Data}, kNormWeight, kNormBias, kKeep};
};

struct DropoutAddRmsNorm : AddRmsNorm<1> {
  static constexpr OperandInfo kInputs[] = {
      {"x", Role::Data}, {"residual", Role::Data}, kNormWeight, kKeep};

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    return resume(round_to(fma(x[3], x[0], x[1]), options.dtype), x, options);
  }
};

// A norm's backward formula, whose gradient of the sum also goes back through the dropout.
template <class Norm>
struct ThroughDropout : Norm {
  static constexpr int kOwnOutputs = int(std::size(Norm::kOutputs));
  static constexpr OperandInfo kRead[] = {{"residual_out", Role::Data},
                                          gradient_of(0),
                                          gradient_of(1),
                                          kNormWeight,
                                          kKeep,
                                          reading(Reads::Nothing, {"residual", Role::Data}),
                                          reading(Reads::Nothing, {"x", Role::Data}),
                                          reading(Reads::Nothing, kNormBias)};
  static constexpr OperandInfo kGiven[] = {
      {"residual", Role::Data}, {"x", Role::Data}, kNormWeight, kNormBias};
  static constexpr std::span<const OperandInfo> kInputs{kRead, 5 + kOwnOutputs};
  static constexpr std::span<const OperandInfo> kOutputs{kGiven, 1 + kOwnOutputs};

  template <class V>
  struct Held : Norm::template Held<V> {
    V keep;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    return {Norm::template hold<M>(x, options), x[4]};
  }
  template <class V, class Factors, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Factors& factors,
                                      const RowOptions<S>& options, V* y) {
    Norm::outputs(held, factors, options, y + 1);
    y[0] = y[1];
    y[1] = y[0] * held.keep;
  }
};

using DropoutRmsNormBackward = ThroughDropout<RmsNormBackward>;
using DropoutLayerNormBackward = ThroughDropout<LayerNormBackward<false>>;

}  // namespace fusewise::math
