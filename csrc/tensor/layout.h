// Shapes and strides of results. All of it takes symbolic sizes, so the Meta kernel is the same
// code as the real ones, and predicts their strides.
#pragma once

#include "call/op.h"
#include "call/shape.h"

namespace fusewise::ops {

// Dimensions, innermost first.
using Order = c10::DimVector;

// The shape to which the call's data inputs broadcast.
Shape broadcast_shape(const Call& call);

Order row_major(int64_t rank);

Order order_of(const Tensor& tensor);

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
