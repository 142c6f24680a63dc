// The device that a call runs on, and the memory it writes there.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "engine/engine.h"
#include "tensor/layout.h"

namespace fusewise::ops {

// In the elementwise ops, such a tensor may stand beside tensors on any device.
enum class HostScalars : bool { Refused, Allowed };
inline bool is_host_scalar(const Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

// While it lives, its device is the current one.
class DeviceContext {
 public:
  // Checks that the call's tensors share a device.
  explicit DeviceContext(const Call& call, HostScalars host_scalars = HostScalars::Refused);

  // False on the meta device.
  [[nodiscard]] bool computes() const { return !device_.is_meta(); }
  [[nodiscard]] bool is_cpu() const { return device_.is_cpu(); }
  [[nodiscard]] const Engine& engine() const;
  [[nodiscard]] Stream stream() const;

  [[nodiscard]] Tensor empty(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                             ScalarType dtype) const;
  [[nodiscard]] Tensor empty(c10::SymIntArrayRef shape, ScalarType dtype) const;

  // Result number `index`: a new tensor, or the caller's once it is found fit to write to.
  [[nodiscard]] Tensor result(int index, c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                              ScalarType dtype) const;

  // As the function of backward_op.h, without a trip through the dispatcher.
  [[nodiscard]] Tensors fill_unwanted(Tensors gradients) const;

 private:
  void check_memory(int index) const;

  const Call& call_;
  c10::Device device_ = c10::kCPU;
  c10::OptionalDeviceGuard guard_;
};

}  // namespace fusewise::ops
