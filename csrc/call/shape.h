// Shapes, whose sizes may be symbolic.
#pragma once

#include <c10/core/SymIntArrayRef.h>
#include <c10/util/DimVector.h>

#include <algorithm>

namespace fusewise::ops {

using Shape = c10::SymDimVector;

inline bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

// Equal, and not symbolic. It spares ordinary tensors the symbolic comparisons, which would show in
// a call's cost.
inline bool concrete_and_equal(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::ranges::equal(a, b, [](const c10::SymInt& x, const c10::SymInt& y) {
    return !x.is_heap_allocated() && x.as_int_unchecked() == y.as_int_unchecked();
  });
}

inline Shape with_last(c10::SymIntArrayRef sizes, const c10::SymInt& last) {
  Shape shape(sizes.begin(), sizes.end());
  shape.back() = last;
  return shape;
}

}  // namespace fusewise::ops
