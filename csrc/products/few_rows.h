// Linear layers of a few rows in one kernel (cuda/decode/few_rows.h), for inference.
#pragma once

#include "products/gate.h"

namespace fusewise::products {

// The arguments of rms_norm after x.
struct Norm {
  OptionalTensor weight;
  double eps;
  double weight_offset;
  bool round_before_weight;

  [[nodiscard]] RowOptions<float> options(at::ScalarType dtype) const;
};

// The result of each layer, or of their gate, and with an `addend` its sum with x, which only a
// norm takes. `biases` may be empty. It gives nothing where the kernel cannot run or would be
// slower. With `reads_early`, the kernel before this one must not write the weights.
std::optional<std::vector<Tensor>> few_rows(const Tensor& x, at::TensorList weights,
                                            c10::ArrayRef<OptionalTensor> biases,
                                            const Gate* gate = nullptr,
                                            const std::optional<Norm>& norm = {},
                                            const OptionalTensor& addend = {},
                                            bool reads_early = false);

}  // namespace fusewise::products
