// Rotary embedding, alone and after RMSNorm, as formulas of rows.h. The engine finds each column's
// partner, and its sign: -1 for the first of a pair, 1 for the second, and 0 if it has no partner.
#pragma once

#include "math/rowwise/norms.h"

namespace fusewise::math {

constexpr OperandInfo kRotaryX{"x", Role::Data};
constexpr OperandInfo kCos{.name = "cos", .role = Role::BroadcastTo, .rotary = true};
constexpr OperandInfo kSin{.name = "sin", .role = Role::BroadcastTo, .rotary = true};
constexpr OperandInfo kPairSign{.name = "", .role = Role::PerColumn, .reads = Reads::PairSign};

// With the sign negated and the partner's sin, this is the transpose, which backward needs.
template <class V>
FUSEWISE_INLINE V rotated(V x, V partner, V sign, V cos, V sin) {
  return select(sign == V(0), x, fma(x, cos, partner * (sign * sin)));
}

struct Rope : RowFormulaBase {
  static constexpr OperandInfo kInputs[] = {kRotaryX, kCos, kSin, reading(Reads::Partner, kRotaryX),
                                            kPairSign};
  static constexpr OperandInfo kOutputs[] = {kOut};
  static constexpr int kSums = 0;

  template <class V>
  using Held = V;

  template <class M, class V, class S>
  static FUSEWISE_INLINE V hold(const V* x, const RowOptions<S>&) {
    return rotated(x[0], x[3], x[4], x[1], x[2]);
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const V& held, NoFactors, const RowOptions<S>&, V* y) {
    y[0] = held;
  }
};

struct RopeBackward : Rope {
  static constexpr OperandInfo kInputs[] = {gradient_of(0),
                                            kCos,
                                            reading(Reads::Partner, kSin),
                                            reading(Reads::Partner, gradient_of(0)),
                                            kPairSign,
                                            reading(Reads::Nothing, kRotaryX)};
  static constexpr OperandInfo kOutputs[] = {kRotaryX};

  template <class M, class V, class S>
  static FUSEWISE_INLINE V hold(const V* x, const RowOptions<S>&) {
    return rotated(x[0], x[3], -x[4], x[1], x[2]);
  }
};

struct RmsNormRope : RmsNorm {
  static constexpr OperandInfo kInputs[] = {kRotaryX,
                                            kCos,
                                            kSin,
                                            kNormWeight,
                                            reading(Reads::Partner, kRotaryX),
                                            reading(Reads::Partner, kNormWeight),
                                            kPairSign};

  // The weights include cos and sin.
  template <class V>
  struct Held : RmsNorm::Held<V> {
    V partner;
    V partner_weight;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    const V weight = x[3] + V(options.weight_offset);
    const V partner_weight = (x[5] + V(options.weight_offset)) * (x[6] * x[2]);
    const auto alone = x[6] == V(0);
    return {{x[0], select(alone, weight, weight * x[1])},
            select(alone, V(0), x[4]),
            select(alone, V(0), partner_weight)};
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const V& r, const RowOptions<S>& options,
                                      V* y) {
    y[0] = fma(normalised(held.x, r, options), held.weight,
               normalised(held.partner, r, options) * held.partner_weight);
  }
};

struct RmsNormRopeBackward : RmsNormBackward {
  static constexpr OperandInfo kInputs[] = {kRotaryX,
                                            gradient_of(0),
                                            kCos,
                                            reading(Reads::Partner, kSin),
                                            reading(Reads::Partner, gradient_of(0)),
                                            kPairSign,
                                            kNormWeight};

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    const V of_norm[] = {x[0], RopeBackward::hold<M>(x + 1, options), V(0), x[6]};
    return RmsNormBackward::hold<M>(of_norm, options);
  }
};

}  // namespace fusewise::math
