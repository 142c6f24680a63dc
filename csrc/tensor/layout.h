// Shapes and strides of results. All of it takes symbolic sizes, so the Meta kernel is the same
// code as the real ones, and predicts their strides.
#pragma once

#include "dispatch/op.h"

namespace fusewise::ops {

using Shape = c10::SymDimVector;

// Dimensions, innermost first.
using Order = c10::DimVector;

inline bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

// The shape to which the tensors among these inputs broadcast.
Shape broadcast_shape(const Call& call, InputMask inputs);

inline Shape with_last(c10::SymIntArrayRef sizes, const c10::SymInt& last) {
  Shape shape(sizes.begin(), sizes.end());
  shape.back() = last;
  return shape;
}

Order row_major(int64_t rank);

// The order in memory of the first tensor that is broadcast least. Null ones are skipped.
Order memory_order(c10::ArrayRef<const Tensor*> tensors, int64_t rank);

// Strides without gaps. A shape with fewer dimensions than the order is aligned with its last ones.
Shape dense_strides(c10::SymIntArrayRef shape, const Order& order);

// The same, but exactly those of `model` where only dimensions of size 1 tell them apart: they
// decide whether torch takes a [N, C, 1, 1] tensor for channels-last.
Shape strides_like(const Tensor* model, c10::SymIntArrayRef shape, const Order& order);

}  // namespace fusewise::ops
