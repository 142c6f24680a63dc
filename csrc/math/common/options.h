// Which formula to run, and its run-time options.
#pragma once

#include <cstdint>
#include <limits>

#include "math/common/dtype.h"

namespace fusewise {

enum class Family : uint8_t { Unary, Gated, Arithmetic };
enum class Direction : uint8_t { Forward, Backward };

struct FormulaId {
  Family family = Family::Unary;
  int row = 0;  // Of the family's table, in table.h.
};

// Where a gated unit clamps its activated operand.
enum class Limit { None, Before, After };

template <class S>
struct Options {
  S parameter = 0;  // An activation's slope or beta, or addcmul's value.
  S limit = 0;
  S offset = 0;
  Limit limit_at = Limit::None;
  bool has_offset = false;
  // Whether to round x + bias, the activation and b + offset to `step_dtype`, as eager does.
  bool rounds_steps = false;
  bool has_bias = false;  // Set only with `rounds_steps`.
  DType step_dtype = DType::Float32;

  template <class To>
  [[nodiscard]] Options<To> as() const {
    return {To(parameter), To(limit),    To(offset), limit_at,
            has_offset,    rounds_steps, has_bias,   step_dtype};
  }
};

enum class RowFormula : uint8_t;  // See row_table.h.

template <class S>
struct RowOptions {
  S eps = 0;
  S weight_offset = 0;
  S scale = 1;
  DType dtype = DType::Float32;  // Of the data: what a formula rounds its steps to.
  bool rounds_before_weight = false;
  bool sigmoid = false;
  bool normalizes = true;

  template <class To>
  [[nodiscard]] RowOptions<To> as() const {
    // A positive eps must stay so, or a row of zeros would give NaN.
    const To kept_eps = eps > 0 && To(eps) == 0 ? std::numeric_limits<To>::denorm_min() : To(eps);
    return {kept_eps, To(weight_offset), To(scale), dtype, rounds_before_weight,
            sigmoid,  normalizes};
  }
};

template <class S>
struct LossOptions {
  int64_t ignore_index = 0;
  S smoothing = 0;
  S softcap = 0;
  S inverse_softcap = 0;
  S z_loss = 0;
  bool caps = false;
  bool weighted = false;

  template <class To>
  [[nodiscard]] LossOptions<To> as() const {
    return {ignore_index, To(smoothing), To(softcap), To(inverse_softcap),
            To(z_loss),   caps,          weighted};
  }
};

// Keeps every scale, and its reciprocal, a normal float32.
constexpr double kLeastAmax = 1e-30;

struct QuantOptions {
  float qmin = -127;
  float qmax = 127;
  float min_amax = 0;
  bool rounds_away = false;
  bool pow2_scale = false;
};

}  // namespace fusewise
