// A dropout's `keep`: the factor of each element, which is 0 or 1 / (1 - p). On the CPU it is a
// tensor of them. On a GPU it is a few int64 that hold a Draw, from which kernels make the factors.
#pragma once

#include "call/op.h"

namespace fusewise::ops {

// What `F.dropout` would draw for a dense tensor of this size and dtype.
Tensor draw_keep(c10::IntArrayRef size, double p, ScalarType dtype, c10::Device device,
                 const std::optional<at::Generator>& generator);

// That the input `keep`, if the op has one, suits data of this shape.
void check_keep(const Call& call, c10::SymIntArrayRef shape);

inline bool holds_draw(const Tensor& keep) { return keep.scalar_type() == at::kLong; }

// x times those factors.
Tensor kept_of(const Tensor& x, const Tensor& keep);

// The factors themselves.
Tensor keep_factors(const Tensor& keep, c10::SymIntArrayRef shape, ScalarType dtype);

}  // namespace fusewise::ops
