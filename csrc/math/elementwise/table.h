// The op table. A row gets its schema, checks, kernels and autograd from here.
#pragma once

#include <array>
#include <stdexcept>
#include <string_view>

#include "math/elementwise/activations.h"
#include "math/elementwise/arithmetic.h"
#include "math/elementwise/formulas.h"

// Name; functor; uses; the keyword that sets its parameter, if any; the parameter's value or
// default. kOp makes the op `name(x)`. kAct makes `act="name"` of the gated, bias and quantising
// ops.
// clang-format off
#define FUSEWISE_ACTIVATIONS(ROW)                                    \
  ROW(abs,         Abs,         kOp,        "",               0)     \
  ROW(sign,        Sign,        kOp,        "",               0)     \
  ROW(neg,         Neg,         kOp,        "",               0)     \
  ROW(step,        Step,        kOp,        "",               0)     \
  ROW(square,      Square,      kOp,        "",               0)     \
  ROW(sqrt,        Sqrt,        kOp,        "",               0)     \
  ROW(exp,         Exp,         kOp,        "",               0)     \
  ROW(log,         Log,         kOp,        "",               0)     \
  ROW(sin,         Sin,         kOp,        "",               0)     \
  ROW(cos,         Cos,         kOp,        "",               0)     \
  ROW(tanh,        Tanh,        kOp,        "",               0)     \
  ROW(relu6,       Relu6,       kOp,        "",               0)     \
  ROW(leaky_relu,  LeakyRelu,   kOp,        "negative_slope", 0.01)  \
  ROW(elu,         Elu,         kOp,        "alpha",          1)     \
  ROW(hardsigmoid, Hardsigmoid, kOp,        "",               0)     \
  ROW(hardswish,   Hardswish,   kOp,        "",               0)     \
  ROW(softplus,    Softplus,    kOp,        "",               0)     \
  ROW(mish,        Mish,        kOp,        "",               0)     \
  ROW(identity,    Identity,    kAct,       "",               0)     \
  ROW(relu,        Relu,        kOp | kAct, "",               0)     \
  ROW(relu2,       Relu2,       kOp | kAct, "",               0)     \
  ROW(sigmoid,     Sigmoid,     kOp | kAct, "",               0)     \
  ROW(silu,        Swish,       kOp | kAct, "",               1)     \
  ROW(swish,       Swish,       kOp | kAct, "beta",           1)     \
  ROW(quick_gelu,  Swish,       kOp | kAct, "",               1.702) \
  ROW(gelu,        Gelu,        kAct,       "",               0)     \
  ROW(gelu_tanh,   GeluTanh,    kAct,       "",               0)

// The formulas whose inputs broadcast against each other.
#define FUSEWISE_ARITHMETIC(ROW)                           \
  ROW(add,            Arithmetic<math::Add>)               \
  ROW(add3,           Arithmetic<math::Add3>)              \
  ROW(sub,            Arithmetic<math::Sub>)               \
  ROW(mul,            Arithmetic<math::Mul>)               \
  ROW(div,            Arithmetic<math::Div>)               \
  ROW(maximum,        Arithmetic<math::Extremum<true>>)    \
  ROW(minimum,        Arithmetic<math::Extremum<false>>)   \
  ROW(addcmul,        Arithmetic<math::Addcmul>)           \
  ROW(biased_sigmoid, BiasedSigmoid)
// clang-format on

namespace fusewise {

constexpr unsigned kOp = 1;
constexpr unsigned kAct = 2;

#define FUSEWISE_ENUMERATOR(name, ...) name,
enum class ActivationRow { FUSEWISE_ACTIVATIONS(FUSEWISE_ENUMERATOR) };
enum class ArithmeticRow { FUSEWISE_ARITHMETIC(FUSEWISE_ENUMERATOR) };
#undef FUSEWISE_ENUMERATOR

struct ActivationEntry {
  const char* name;
  const char* functor;
  unsigned uses;
  const char* keyword;
  double parameter;
};

#define FUSEWISE_ENTRY(name, Functor, ...) {#name, #Functor, __VA_ARGS__},
constexpr ActivationEntry kActivations[] = {FUSEWISE_ACTIVATIONS(FUSEWISE_ENTRY)};
#undef FUSEWISE_ENTRY

// For each row, the first `act` that has its functor and so can stand for it, or else itself.
constexpr auto kFirstActLike = [] {
  std::array<int, std::size(kActivations)> first{};
  for (int row = 0; row < int(first.size()); ++row) {
    const auto stands_for = [&](const ActivationEntry& other) {
      return (other.uses & kAct) != 0 &&
             std::string_view(other.functor) == kActivations[row].functor;
    };
    while (first[row] < row && !stands_for(kActivations[first[row]])) ++first[row];
  }
  return first;
}();

// Calls Visitor::visit<Formula>(args...) for one row of a family. Rows that share a functor share
// the instantiation.
template <Family kFamily, class Visitor, class... Args>
auto visit_formula(int row, Args&&... args) {
  if constexpr (kFamily == Family::Arithmetic) {
#define FUSEWISE_CASE(name, Formula)                        \
  if (row == int(ArithmeticRow::name)) {                    \
    return Visitor::template visit<math::Formula>(args...); \
  }
    FUSEWISE_ARITHMETIC(FUSEWISE_CASE)
#undef FUSEWISE_CASE
  } else {
#define FUSEWISE_CASE(name, Functor, uses, ...)                                    \
  if (row == int(ActivationRow::name)) {                                           \
    constexpr bool kIsAct = ((uses) & kAct) != 0;                                  \
    if constexpr (kFamily == Family::Unary) {                                      \
      return Visitor::template visit<math::Unary<math::Functor, kIsAct>>(args...); \
    } else if constexpr (kIsAct) {                                                 \
      return Visitor::template visit<math::Gated<math::Functor>>(args...);         \
    }                                                                              \
  }
    FUSEWISE_ACTIVATIONS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
  }
  throw std::logic_error("fusewise: no such formula");
}

template <class Visitor, class... Args>
auto visit_formula(FormulaId id, Args&&... args) {
  if (id.family == Family::Unary) return visit_formula<Family::Unary, Visitor>(id.row, args...);
  if (id.family == Family::Gated) return visit_formula<Family::Gated, Visitor>(id.row, args...);
  return visit_formula<Family::Arithmetic, Visitor>(id.row, args...);
}

}  // namespace fusewise
