// A GPU kernel that walks along rows would write a transposed result one element to a sector, which
// costs more than a copy does. So it writes dense rows, and ATen moves them.
//
//   StagedOutputs staged(context);
//   builder.place(slot, View::to_write(staged.add(out), rank));
//   context.engine().rows(plan, context.stream());
//   staged.write_back();
#pragma once

#include "cuda/tuning.h"
#include "tensor/device_context.h"

namespace fusewise::ops {

class StagedOutputs {
 public:
  explicit StagedOutputs(const DeviceContext& context) : context_(context) {}

  // The tensor that the kernel should write in place of `out`; usually `out` itself. With `must`,
  // a GPU kernel gets another in any case.
  [[nodiscard]] Tensor add(const Tensor& out, bool must = false) {
    if (context_.is_cpu()) return out;
    const bool gains = out.numel() > cuda::tuning::kSmallElements && out.stride(-1) != 1 &&
                       out.size(-1) >= cuda::tuning::kStagedRow;
    if (!gains && !must) return out;
    return staged_.emplace_back(out, context_.empty(out.sym_sizes(), out.scalar_type())).second;
  }

  void write_back() const {
    for (const auto& [out, dense] : staged_) out.copy_(dense);
  }

 private:
  const DeviceContext& context_;
  std::vector<std::pair<Tensor, Tensor>> staged_;
};

}  // namespace fusewise::ops
