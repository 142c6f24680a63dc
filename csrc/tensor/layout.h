// Shapes and strides of results. All of it takes symbolic sizes, so the Meta kernel is the same
// code as the real ones, and predicts their strides.
#pragma once

#include "dispatch/op.h"

namespace fusewise::ops {

using Shape = c10::SymDimVector;

// Dimensions, innermost first.
using Order = c10::DimVector;

inline bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

// Equal, and not symbolic. It spares ordinary tensors the symbolic comparisons, which would show in
// a call's cost.
inline bool concrete_and_equal(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::ranges::equal(a, b, [](const c10::SymInt& x, const c10::SymInt& y) {
    return !x.is_heap_allocated() && x.as_int_unchecked() == y.as_int_unchecked();
  });
}

// The shape to which the call's data inputs broadcast.
Shape broadcast_shape(const Call& call);

inline Shape with_last(c10::SymIntArrayRef sizes, const c10::SymInt& last) {
  Shape shape(sizes.begin(), sizes.end());
  shape.back() = last;
  return shape;
}

Order row_major(int64_t rank);

// The order in memory of the first data input that is broadcast least. `also` counts after them.
Order data_order(const Call& call, int64_t rank, const Tensor* also = nullptr);

// That of `out` if the call has one, and else the data's.
Order result_order(const Call& call, int64_t rank);

// Strides without gaps. A shape with fewer dimensions than the order is aligned with its last ones.
Shape dense_strides(c10::SymIntArrayRef shape, const Order& order);

// The same, but exactly those of `model` where only dimensions of size 1 tell them apart: they
// decide whether torch takes a [N, C, 1, 1] tensor for channels-last.
Shape strides_like(const Tensor* model, c10::SymIntArrayRef shape, const Order& order);

}  // namespace fusewise::ops
