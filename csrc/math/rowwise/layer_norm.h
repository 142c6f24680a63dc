// LayerNorm, as formulas of rows.h. Without kModulated they lack `scale` and `shift`. Where those
// come alone, the op passes them as the weight and the bias, with a weight_offset of 1.
#pragma once

#include "math/rowwise/norms.h"

namespace fusewise::math {

constexpr OperandInfo kNormBias{"bias", Role::PerColumn, Kind::Optional};
constexpr OperandInfo kModulationScale{"scale", Role::BroadcastTo, Kind::Optional};
constexpr OperandInfo kModulationShift{"shift", Role::BroadcastTo, Kind::Optional};
constexpr OperandInfo kResidualGate{
    .name = "gate", .role = Role::BroadcastTo, .kind = Kind::Optional, .absent = 1};

// The corrected two-pass algorithm: the second round also sums the deviations from the first
// round's mean, which shows by how much that mean was rounded.
template <class V>
struct Moments {
  V mean;
  V correction;
  V r;

  // `sums` are those of the deviations and of their squares.
  template <class M, class S>
  static FUSEWISE_INLINE Moments of(const Centring<V>& row, const V* sums,
                                    const RowOptions<S>& options) {
    // A true division, so that a constant row is centred exactly.
    const V correction = sums[0] / row.width;
    const V variance = clamp_min(fma(-sums[0], correction, sums[1]), V(0)) * row.per_column;
    return {row.mean, correction, M::rsqrt(variance + V(options.eps))};
  }

  [[nodiscard]] FUSEWISE_INLINE V normalised(V x) const { return (x - mean - correction) * r; }
};

template <bool kModulated>
struct LayerNorm : RowFormulaBase {
  static constexpr OperandInfo kAll[] = {
      {"x", Role::Data}, kNormWeight, kNormBias, kModulationScale, kModulationShift};
  static constexpr std::span<const OperandInfo> kInputs{kAll, kModulated ? 5 : 3};
  static constexpr OperandInfo kOutputs[] = {kOut};
  static constexpr bool kCentres = true;
  static constexpr bool kResumes = true;
  static constexpr int kSums = 2;

  // The modulation is folded into the weight and the bias.
  template <class V>
  struct Held {
    V x;
    V weight;
    V bias;
  };

  template <class V, class S>
  static FUSEWISE_INLINE Held<V> fold(V x, const V* affine, const V* modulation,
                                      const RowOptions<S>& options) {
    if constexpr (kModulated) {
      const V factor = V(1) + modulation[0];
      return {x, affine[0] * factor, fma(affine[1], factor, modulation[1])};
    } else {
      return {x, affine[0] + V(options.weight_offset), affine[1]};
    }
  }

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    return resume(x[0], x, options);
  }
  template <class V, class S>
  static FUSEWISE_INLINE Held<V> resume(V value, const V* x, const RowOptions<S>& options) {
    return fold(value, x + 1, x + 3, options);
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const Held<V>& held, V mean, V* t) {
    t[0] = held.x - mean;
    t[1] = t[0] * t[0];
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE Moments<V> factors(const V* sums, const Centring<V>& row,
                                            const RowOptions<S>& options) {
    return Moments<V>::template of<M>(row, sums, options);
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Moments<V>& moments,
                                      const RowOptions<S>&, V* y) {
    y[0] = fma(moments.normalised(held.x), held.weight, held.bias);
  }
};

// LayerNorm of h = residual + gate x, which is rounded once and returned too.
template <bool kModulated>
struct AddLayerNorm : LayerNorm<kModulated> {
  using Norm = LayerNorm<kModulated>;
  template <class V>
  using Held = typename Norm::template Held<V>;

  static constexpr OperandInfo kAll[] = {{"x", Role::Broadcast},
                                         {"residual", Role::Broadcast},
                                         kNormWeight,
                                         kNormBias,
                                         kResidualGate,
                                         kModulationScale,
                                         kModulationShift};
  static constexpr std::span<const OperandInfo> kInputs{kAll, kModulated ? 7 : 5};
  static constexpr OperandInfo kOutputs[] = {kOut, {"residual_out", Role::Data}};
  static constexpr int kEarlyOutput = 1;

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    return resume(round_to(fma(x[4], x[0], x[1]), options.dtype), x, options);
  }
  template <class V>
  static FUSEWISE_INLINE V early_output(const Held<V>& held) {
    return held.x;
  }
  template <class V, class S>
  static FUSEWISE_INLINE Held<V> resume(V h, const V* x, const RowOptions<S>& options) {
    return Norm::fold(h, x + 2, x + 5, options);
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Moments<V>& moments,
                                      const RowOptions<S>& options, V* y) {
    Norm::outputs(held, moments, options, y);
    y[kEarlyOutput] = held.x;
  }
};

// The second gradient is added, as in RmsNormBackward.
template <bool kModulated>
struct LayerNormBackward : RowFormulaBase {
  static constexpr OperandInfo kAll[] = {{"x", Role::Data},
                                         gradient_of(0),
                                         gradient_of(1),
                                         kNormWeight,
                                         kNormBias,
                                         kModulationScale,
                                         reading(Reads::Nothing, kModulationShift)};
  static constexpr OperandInfo kGradients[] = {kAll[0], kNormWeight, kNormBias, kModulationScale,
                                               kModulationShift};
  static constexpr OperandInfo kOfEitherPair[] = {kAll[0], kModulationScale, kModulationShift};
  static constexpr std::span<const OperandInfo> kInputs{kAll, kModulated ? 7 : 4};
  static constexpr std::span<const OperandInfo> kOutputs{kModulated ? kGradients : kOfEitherPair,
                                                         kModulated ? 5 : 3};
  static constexpr bool kCentres = true;
  static constexpr int kSums = 4;

  template <class V>
  struct Held {
    V x;
    V grad_y;
    V grad_residual;
    V grad_affine;  // Of n weight + bias.
    V weight;
    V bias;
  };
  template <class V>
  struct Factors {
    Moments<V> moments;
    V mean_grad;
    V projection;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    if constexpr (kModulated) {
      return {x[0], x[1], x[2], x[1] * (V(1) + x[5]), x[3], x[4]};
    } else {
      return {x[0], x[1], x[2], x[1], x[3] + V(options.weight_offset), V(0)};
    }
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const Held<V>& held, V mean, V* t) {
    t[0] = held.x - mean;
    t[1] = t[0] * t[0];
    t[2] = held.grad_affine * held.weight;
    t[3] = t[0] * t[2];
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE Factors<V> factors(const V* sums, const Centring<V>& row,
                                            const RowOptions<S>& options) {
    const auto moments = Moments<V>::template of<M>(row, sums, options);
    const V covariance = fma(-moments.correction, sums[2], sums[3]) * row.per_column;
    return {moments, sums[2] * row.per_column, -(covariance * moments.r)};
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const Factors<V>& f,
                                      const RowOptions<S>&, V* y) {
    const V n = f.moments.normalised(held.x);
    const V centred_grad = held.grad_affine * held.weight - f.mean_grad;
    y[0] = fma(f.moments.r, fma(n, f.projection, centred_grad), held.grad_residual);
    y[1] = held.grad_affine * n;
    y[2] = held.grad_affine;
    if constexpr (kModulated) {
      y[3] = held.grad_y * fma(n, held.weight, held.bias);
      y[4] = held.grad_y;
    }
  }
};

}  // namespace fusewise::math
