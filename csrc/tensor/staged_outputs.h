// A GPU kernel that walks along rows would write a transposed result one element to a sector, which
// costs more than a copy does. So it writes dense rows, which a copy then moves.
//
//   StagedOutputs staged(context);
//   builder.place(slot, View::to_write(staged.add(out), rank));
//   context.engine().rows(plan, context.stream());
//   staged.write_back();
#pragma once

#include "cuda/tuning.h"
#include "tensor/copy.h"

namespace fusewise::ops {

inline bool gains_by_staging(const Tensor& tensor) {
  return tensor.numel() > cuda::tuning::kSmallElements && tensor.stride(-1) > 1 &&
         tensor.size(-1) >= cuda::tuning::kStagedRow;
}

// The same for an input: itself, or a copy.
inline Tensor with_dense_rows(const DeviceContext& context, const Tensor& input) {
  if (context.is_cpu() || !gains_by_staging(input)) return input;
  Tensor dense = context.empty(input.sym_sizes(), input.scalar_type());
  copy_across(context, dense, input);
  return dense;
}

class StagedOutputs {
 public:
  explicit StagedOutputs(const DeviceContext& context) : context_(context) {}

  // The tensor that the kernel should write in place of `out`; usually `out` itself. With `must`,
  // a GPU kernel gets another in any case.
  [[nodiscard]] Tensor add(const Tensor& out, bool must = false) {
    if (context_.is_cpu()) return out;
    if (!gains_by_staging(out) && !must) return out;
    return staged_.emplace_back(out, context_.empty(out.sym_sizes(), out.scalar_type())).second;
  }

  void write_back() const {
    for (const auto& [out, dense] : staged_) copy_across(context_, out, dense);
  }

 private:
  const DeviceContext& context_;
  std::vector<std::pair<Tensor, Tensor>> staged_;
};

}  // namespace fusewise::ops
