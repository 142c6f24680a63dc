// Whole tensors as the value type of the formulas in math/, which so become graphs of ATen ops that
// autograd can differentiate again. Include it before any formula.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include <variant>

#include "math/common/exact.h"
#include "math/common/scalar.h"
#include "tensor/plan_builder.h"

namespace fusewise::ops {

// A constant stays a number until it meets a tensor.
template <class Constant>
struct TensorOr {
  std::variant<Constant, at::Tensor> held;

  TensorOr() = default;
  explicit TensorOr(Constant constant) : held(constant) {}
  explicit TensorOr(at::Tensor tensor) : held(std::move(tensor)) {}

  // With the shape, dtype and device of `like` if it is a constant.
  [[nodiscard]] at::Tensor tensor(const at::Tensor& like) const {
    const auto* constant = std::get_if<Constant>(&held);
    return constant ? like.new_full_symint(like.sym_sizes(), *constant)
                    : std::get<at::Tensor>(held);
  }
};
using TensorValue = TensorOr<double>;
using TensorMask = TensorOr<bool>;

#define FUSEWISE_OPERATOR(Result, op)                                                      \
  inline Result operator op(const TensorValue& a, const TensorValue& b) {                  \
    return std::visit([](const auto& x, const auto& y) { return Result(x op y); }, a.held, \
                      b.held);                                                             \
  }
FUSEWISE_OPERATOR(TensorValue, +)
FUSEWISE_OPERATOR(TensorValue, *)
FUSEWISE_OPERATOR(TensorMask, <)
FUSEWISE_OPERATOR(TensorMask, <=)
FUSEWISE_OPERATOR(TensorMask, >)
FUSEWISE_OPERATOR(TensorMask, >=)
FUSEWISE_OPERATOR(TensorMask, ==)
#undef FUSEWISE_OPERATOR

// Defines f(x) by a tensor method and an expression in the number x.
#define FUSEWISE_FUNCTION(name, method, of_number)                 \
  inline TensorValue name(const TensorValue& value) {              \
    if (const auto* tensor = std::get_if<at::Tensor>(&value.held)) \
      return TensorValue(tensor->method());                        \
    const double x = std::get<double>(value.held);                 \
    return TensorValue(of_number);                                 \
  }
FUSEWISE_FUNCTION(operator-, neg, -x)
FUSEWISE_FUNCTION(abs, abs, std::abs(x))
FUSEWISE_FUNCTION(inverse, reciprocal, 1 / x)

struct TensorFunctions {
#define FUSEWISE_ELEMENTARY(name) static FUSEWISE_FUNCTION(name, name, math::Libm::name(x))
  FUSEWISE_ELEMENTARY(sqrt)
  FUSEWISE_ELEMENTARY(exp)
  FUSEWISE_ELEMENTARY(expm1)
  FUSEWISE_ELEMENTARY(log)
  FUSEWISE_ELEMENTARY(log1p)
  FUSEWISE_ELEMENTARY(sin)
  FUSEWISE_ELEMENTARY(cos)
  FUSEWISE_ELEMENTARY(tanh)
  FUSEWISE_ELEMENTARY(erfc)
  FUSEWISE_ELEMENTARY(sigmoid)
#undef FUSEWISE_ELEMENTARY
};
#undef FUSEWISE_FUNCTION

using TensorMath = math::Exact<TensorValue, TensorFunctions>;

// ATen's own number - tensor and number / tensor work in place, which vmap cannot always do.
inline TensorValue operator-(const TensorValue& a, const TensorValue& b) { return a + -b; }

inline TensorValue operator/(const TensorValue& a, const TensorValue& b) {
  const auto* dividend = std::get_if<at::Tensor>(&a.held);
  if (!dividend) return a * inverse(b);
  return std::visit([&](const auto& divisor) { return TensorValue(dividend->div(divisor)); },
                    b.held);
}

inline TensorValue select(const TensorMask& mask, const TensorValue& a, const TensorValue& b) {
  if (const bool* constant = std::get_if<bool>(&mask.held)) return *constant ? a : b;
  const auto where = [&](const auto& x, const auto& y) {
    return at::where(std::get<at::Tensor>(mask.held), x, y);
  };
  return TensorValue(std::visit(where, a.held, b.held));
}

inline TensorValue fma(const TensorValue& a, const TensorValue& b, const TensorValue& c) {
  return a * b + c;
}

// No gradient passes at the bound, whichever version of torch this is.
inline TensorValue clamp_min(const TensorValue& x, const TensorValue& bound) {
  return select(x <= bound, bound, x);
}
inline TensorValue clamp_max(const TensorValue& x, const TensorValue& bound) {
  return select(x >= bound, bound, x);
}

inline TensorValue round_to(const TensorValue& x, DType dtype) {
  const auto& tensor = std::get<at::Tensor>(x.held);
  return TensorValue(tensor.to(torch_dtype(dtype)).to(tensor.scalar_type()));
}

}  // namespace fusewise::ops
