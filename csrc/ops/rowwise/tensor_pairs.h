// The pairs of rotary embedding on whole tensors, for derivatives and decompositions.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "dispatch/op.h"

namespace fusewise::ops {

class TensorPairs {
 public:
  // The first `columns` of rows like those of `data` are in pairs.
  TensorPairs(const Tensor& data, const c10::SymInt& columns, bool interleaved) {
    const Tensor column = at::arange(data.sym_size(-1), data.options().dtype(at::kLong));
    const Tensor paired = column.lt(columns).to(at::kLong);
    const Tensor first = interleaved ? column.remainder(2).eq(0) : column.lt(columns / 2);
    sign_ = at::where(first, paired.neg(), paired);
    own_ = column * paired;
    partner_ = own_ - sign_.mul(interleaved ? 1 : columns / 2);
  }

  // What a formula reads of an input. It has the data's width; past the pairs it means nothing.
  [[nodiscard]] Tensor own(const Tensor& input) const { return input.index_select(-1, own_); }
  [[nodiscard]] Tensor partner(const Tensor& input) const {
    return input.index_select(-1, partner_);
  }
  [[nodiscard]] Tensor sign(ScalarType dtype) const { return sign_.to(dtype); }

 private:
  Tensor sign_;
  Tensor own_;
  Tensor partner_;
};

}  // namespace fusewise::ops
