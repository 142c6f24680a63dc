// A norm that also gives its result in FP8, for the products that follow it.
#pragma once

#include "ops/rowwise/row_op.h"

namespace fusewise::ops {

// The e4m3 values and the scales of y's rows. Where the norm's kernel writes none, act_quant does.
class Fp8Results {
 public:
  Fp8Results(const DeviceContext& context, Tensor y);

  // Null if y is not as a kernel needs it.
  [[nodiscard]] Fp8Copy* for_engine();
  [[nodiscard]] Tensors finished() const;

 private:
  Tensor y_;
  Tensors results_;
  Fp8Copy copy_{};
};

// `_NAME_fp8`, whose last two results are those. They take no gradient.
std::unique_ptr<PublicOp> make_fp8_norm(const RowOp& norm);

}  // namespace fusewise::ops
