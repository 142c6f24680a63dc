// Which plane formula to run, and its run-time options.
#pragma once

#include "math/common/options.h"

namespace fusewise {

enum class PlaneFormula : uint8_t;  // See plane_table.h.

template <class S>
struct PlaneOptions {
  int act = 0;      // The first row of the table of activations that has its functor.
  S parameter = 1;  // The activation's, or addcmul's value.
  S eps = 0;
  S least_squares = 0;  // A smaller sum of squares counts as this.
  S per_channel = 0;    // 1 / channels

  template <class To>
  [[nodiscard]] PlaneOptions<To> as() const {
    const To kept_eps = RowOptions<S>{.eps = eps}.template as<To>().eps;
    return {act, To(parameter), kept_eps, To(least_squares), To(per_channel)};
  }
};

}  // namespace fusewise
