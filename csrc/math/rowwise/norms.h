// The norms, as formulas of rows.h.
#pragma once

#include "math/rowwise/rows.h"

namespace fusewise::math {

constexpr OperandInfo kNormWeight{
    .name = "weight", .role = Role::PerColumn, .kind = Kind::Optional, .absent = 1};

// What RMSNorm's forward and backward share.
struct RmsNormBase : RowFormulaBase {
  template <class M, class V, class S>
  static FUSEWISE_INLINE V inverse_rms(V sum_of_squares, V per_column,
                                       const RowOptions<S>& options) {
    return M::rsqrt(fma(sum_of_squares, per_column, V(options.eps)));
  }

  template <class V, class S>
  static FUSEWISE_INLINE V normalised(V x, V r, const RowOptions<S>& options) {
    return options.rounds_before_weight ? round_to(x * r, options.dtype) : x * r;
  }

  template <class S, class Body>
  static FUSEWISE_INLINE void with_constant_flags(RowOptions<S> options, Body body) {
    if (options.rounds_before_weight) {
      options.rounds_before_weight = true;
      body(options);
    } else {
      options.rounds_before_weight = false;
      body(options);
    }
  }
};

struct RmsNorm : RmsNormBase {
  static constexpr OperandInfo kInputs[] = {{"x", Role::Data}, kNormWeight};
  static constexpr OperandInfo kOutputs[] = {kOut};
  static constexpr int kSums = 1;

  template <class V>
  struct Held {
    V x;
    V weight;
  };

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>&) {
    return {x[0], x[1]};
  }
  template <class V>
  static FUSEWISE_INLINE void terms(const Held<V>& held, V* t) {
    t[0] = held.x * held.x;
  }
  template <class M, class V, class S>
  static FUSEWISE_INLINE V factors(const V* sums, V per_column, const RowOptions<S>& options) {
    return inverse_rms<M>(sums[0], per_column, options);
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const V& r, const RowOptions<S>& options,
                                      V* y) {
    y[0] = normalised(held.x, r, options) * (held.weight + V(options.weight_offset));
  }
};

// RmsNorm of h, the sum of x and one or two residuals, which is rounded once and returned too.
template <int kResiduals>
struct AddRmsNorm : RmsNorm {
  static constexpr OperandInfo kWithTwo[] = {{"x", Role::Broadcast},
                                             {"residual", Role::Broadcast},
                                             kNormWeight,
                                             {"residual2", Role::Broadcast, Kind::Optional}};
  static constexpr std::span<const OperandInfo> kInputs{kWithTwo, 2 + kResiduals};
  static constexpr OperandInfo kOutputs[] = {kOut, {"residual_out", Role::Data}};
  static constexpr int kEarlyOutput = 1;

  template <class M, class V, class S>
  static FUSEWISE_INLINE Held<V> hold(const V* x, const RowOptions<S>& options) {
    V h = x[0] + x[1];
    if constexpr (kResiduals == 2) h = h + x[3];
    return resume(round_to(h, options.dtype), x, options);
  }
  template <class V>
  static FUSEWISE_INLINE V early_output(const Held<V>& held) {
    return held.x;
  }
  template <class V, class S>
  static FUSEWISE_INLINE Held<V> resume(V h, const V* x, const RowOptions<S>&) {
    return {h, x[2]};
  }
  template <class V, class S>
  static FUSEWISE_INLINE void outputs(const Held<V>& held, const V& r, const RowOptions<S>& options,
                                      V* y) {
    RmsNorm::outputs(held, r, options, y);
    y[kEarlyOutput] = early_output(held);
  }
};

// The second gradient is one that x has from elsewhere, such as a residual path. It is added.
struct RmsNormBackward : RmsNormBase {
  static constexpr OperandInfo kInputs[] = {
      {"x", Role::Data}, gradient_of(0), gradient_of(1), kNormWeight};
  static constexpr OperandInfo kOutputs[] = {kInputs[0], kNormWeight};
  static constexpr int kSums = 2;

  template <class V>
  struct Held {
    V x;
    V grad_y;
    V grad_residual;
    V grad_normalised;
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
    t[0] = held.x * held.x;
    t[1] = held.x * held.grad_normalised;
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
    y[0] = fma(f.r, fma(held.x, f.projection, held.grad_normalised), held.grad_residual);
    y[1] = held.grad_y * normalised(held.x, f.r, options);
  }
};

}  // namespace fusewise::math
