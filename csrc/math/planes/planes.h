// What the plane engines ask of a formula. They walk a batch of matrices, each operand of which may
// lie in memory by rows or by columns, or be broadcast. A formula derives from PlaneFormulaBase:
//
//   kInputs                      how many it reads
//   kSums                        how many terms it gives, which are added up along one axis; with
//                                none it gives one result, which is stored
//   apply(x, act, options, y)    those, for one element. `act` is an AnyAct.
#pragma once

#include "math/elementwise/table.h"
#include "math/planes/plane_options.h"

namespace fusewise::math {

// A slice's pivot is the mean of its first elements: of so many, or of fewer for 16-bit data.
constexpr int kPivotElements = 16;

struct PlaneFormulaBase {
  static constexpr int kSums = 0;
  static constexpr bool kActivates = false;
  using ShortPrecision = Short;  // For 16-bit data.

  // Whether apply() gets a further input, which lies near the mean of input 0 over the slice that
  // is being added up. That pivot is stored after the sums.
  static constexpr bool kPivots = false;

  // The input that is a dropout's factor, which a GPU draws as it goes; or -1.
  static constexpr int kDrawn = -1;
};

template <int kRow>
constexpr bool kIsDistinctAct =
    (kActivations[kRow].uses & kAct) != 0 && kFirstActLike[kRow] == kRow;

// An `act` that is chosen at run time. Where `row` is a constant, only that one is compiled.
template <class M, class V>
struct AnyAct {
  using Math = M;

  int row;
  V parameter;

#define FUSEWISE_CASE(name, Functor, ...)                                               \
  if constexpr (kIsDistinctAct<int(ActivationRow::name)>) {                             \
    if (row == int(ActivationRow::name)) return Functor<M, V>::FUSEWISE_OF_THE_FUNCTOR; \
  }
  [[nodiscard]] FUSEWISE_INLINE V value(V z) const {
#define FUSEWISE_OF_THE_FUNCTOR value(z, parameter)
    FUSEWISE_ACTIVATIONS(FUSEWISE_CASE)
#undef FUSEWISE_OF_THE_FUNCTOR
    __builtin_unreachable();
  }

  [[nodiscard]] FUSEWISE_INLINE V gradient(V z, V grad) const {
#define FUSEWISE_OF_THE_FUNCTOR gradient(z, parameter, grad)
    FUSEWISE_ACTIVATIONS(FUSEWISE_CASE)
#undef FUSEWISE_OF_THE_FUNCTOR
    __builtin_unreachable();
  }
#undef FUSEWISE_CASE
};

struct ActivatingFormula : PlaneFormulaBase {
  static constexpr bool kActivates = true;
};

struct GradientFormula : ActivatingFormula {
  using ShortPrecision = Medium;
};

}  // namespace fusewise::math

#define FUSEWISE_PLANE_APPLY                                                     \
  template <class V, class Act, class S>                                         \
  static FUSEWISE_INLINE void apply(const V* x, [[maybe_unused]] const Act& act, \
                                    [[maybe_unused]] const PlaneOptions<S>& options, V* y)
