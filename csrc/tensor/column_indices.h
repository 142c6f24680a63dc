#pragma once

#include <ATen/core/Tensor.h>

namespace fusewise::ops {

// 0, 1, 2 ... for the last dimension. at::arange would give a plain tensor, which a DTensor
// refuses.
inline at::Tensor column_indices(const at::Tensor& rows) {
  return rows.new_ones_symint({rows.sym_size(-1)}, at::kLong).cumsum(0).sub(1);
}

}  // namespace fusewise::ops
