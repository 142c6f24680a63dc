// Turns tensors into the pointers and strides of a plan.
//
//   PlanBuilder builder(plan, shape, order);
//   builder.place(slot::kInput, View::of(x, rank));
//   builder.coalesce_dimensions();
#pragma once

#include "engine/plan.h"
#include "tensor/layout.h"

namespace fusewise::ops {

DType engine_dtype(ScalarType dtype);
ScalarType torch_dtype(DType dtype);

// The dtype in which to compute: float64 if any of these is, and else float32. Undefined tensors
// do not count.
ScalarType compute_dtype(c10::ArrayRef<Tensor> tensors);

// An operand, with a stride in bytes for each dimension of an iteration space.
struct View {
  Operand operand;
  c10::DimVector strides;

  // Broadcast to `rank` dimensions.
  static View of(const Tensor& tensor, int64_t rank);
  // The same, for an engine to write to: a copy-on-write tensor gets its own memory.
  static View to_write(const Tensor& tensor, int64_t rank);
  // A 1-D tensor that runs along `dim`.
  static View along(const Tensor& vector, int64_t dim, int64_t rank);
  static View constant(double value, int64_t rank);

  // Half 0 or 1 along `dim`, which then has `size` elements.
  [[nodiscard]] View half(int which, int64_t dim, int64_t size, bool interleaved) const;
};

class PlanBuilder {
 public:
  // With `rows`, the last dimension comes first and stays apart, whatever its size and stride.
  PlanBuilder(Plan& plan, c10::IntArrayRef shape, const Order& order, bool rows = false);

  // A float64 operand makes the plan's precision Double.
  void place(int slot, const View& view);

  // Joins neighbours that every operand walks as one.
  void coalesce_dimensions();

 private:
  Plan& plan_;
  bool rows_;
  Order dims_;  // The tensors' dimension for each of the plan's.
};

inline c10::IntArrayRef concrete(const Shape& shape) { return c10::asIntArrayRefUnchecked(shape); }

}  // namespace fusewise::ops
