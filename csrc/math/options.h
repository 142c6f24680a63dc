// Which formula to run, and its run-time options.
#pragma once

#include <cstdint>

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

  template <class To>
  [[nodiscard]] Options<To> as() const {
    return {To(parameter), To(limit), To(offset), limit_at, has_offset};
  }
};

}  // namespace fusewise
