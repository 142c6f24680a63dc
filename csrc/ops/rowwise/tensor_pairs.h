// The pairs of rotary embedding on whole tensors, for derivatives and decompositions.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "call/op.h"
#include "tensor/column_indices.h"

namespace fusewise::ops {

class TensorPairs {
 public:
  // The first `columns` of rows like those of `data` are in pairs.
  TensorPairs(const Tensor& data, const c10::SymInt& columns, bool interleaved) {
    const Tensor column = column_indices(data);
    const Tensor paired = column.lt(columns).to(at::kLong);
    const Tensor first = interleaved ? column.remainder(2).eq(0) : column.lt(columns / 2);
    sign_ = at::where(first, paired.neg(), paired);
    own_ = column * paired;
    partner_ = own_ - sign_.mul(interleaved ? 1 : columns / 2);
  }

  // What a formula reads of an input. It has the data's width; past the pairs it means nothing.
  [[nodiscard]] Tensor own(const Tensor& input) const { return pick(input, own_); }
  [[nodiscard]] Tensor partner(const Tensor& input) const { return pick(input, partner_); }
  [[nodiscard]] Tensor sign(ScalarType dtype) const { return sign_.to(dtype); }

 private:
  // Not index_select, whose gradient DTensor lacks in torch 2.11.
  static Tensor pick(const Tensor& input, const Tensor& columns) {
    std::vector<c10::SymInt> sizes = input.sym_sizes().vec();
    sizes.back() = columns.sym_size(0);
    return input.gather(-1, columns.expand_symint(sizes));
  }

  Tensor sign_;
  Tensor own_;
  Tensor partner_;
};

}  // namespace fusewise::ops
