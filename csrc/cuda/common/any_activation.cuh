// A map that stands for a whole set of activations, so that one kernel serves them all and branches
// once, between its loads and its stores. Those take most of a kernel's time to compile.
#pragma once

#include "cuda/common/primitives.cuh"

#include "math/elementwise/table.h"

namespace fusewise::cuda {

// With kActs, the activations that are an `act`; without, the others.
template <Family kFamily, bool kActs, Direction kDirection>
struct ActivationSet {
  template <template <class, class> class Activation>
  using MapOf = math::Map<std::conditional_t<kFamily == Family::Gated, math::Gated<Activation>,
                                             math::Unary<Activation, kActs>>,
                          kDirection>;

  // Rows of the table that share a functor count once.
  template <int kRow>
  static constexpr bool kHas =
      ((kActivations[kRow].uses & kAct) != 0) == kActs && kFirstActLike[kRow] == kRow;

  // All of the set have the same operands, which it takes from any one that approximates.
  struct Map : MapOf<math::Swish> {
    // Calls body(the map of this row of the table).
    template <class Body>
    static FUSEWISE_INLINE void choose(int row, Body body) {
#define FUSEWISE_CASE(name, Functor, ...)                                     \
  if constexpr (kHas<int(ActivationRow::name)>) {                             \
    if (row == int(ActivationRow::name)) return body(MapOf<math::Functor>{}); \
  }
      FUSEWISE_ACTIVATIONS(FUSEWISE_CASE)
#undef FUSEWISE_CASE
      __builtin_unreachable();
    }
  };
};

}  // namespace fusewise::cuda
