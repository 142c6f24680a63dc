// The device that a call runs on, and the memory it writes there.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "engine/engine.h"
#include "tensor/layout.h"

namespace fusewise::ops {

// An input that need not have the data's shape may be such a tensor, whatever the device of the
// others.
inline bool is_host_scalar(const Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

Stream current_stream(c10::Device device);

// While it lives, its device is the current one.
class DeviceContext {
 public:
  // Checks that the call's tensors share a device, and that their elements are there.
  explicit DeviceContext(const Call& call);

  // False on the meta device.
  [[nodiscard]] bool computes() const { return !device_.is_meta(); }
  [[nodiscard]] bool is_cpu() const { return device_.is_cpu(); }
  [[nodiscard]] const Engine& engine() const;
  [[nodiscard]] Stream stream() const { return current_stream(device_); }

  [[nodiscard]] Tensor empty(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                             ScalarType dtype) const;
  [[nodiscard]] Tensor empty(c10::SymIntArrayRef shape, ScalarType dtype) const;

  // Result number `index`: a new tensor, or the caller's once it is found fit to write to.
  [[nodiscard]] Tensor result(int index, c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                              ScalarType dtype) const;

  // For an input's gradient, with its dimensions in this order.
  [[nodiscard]] Tensor empty_gradient(const Tensor& input, const Order& order) const;

  // The input itself, or a copy on this device if it is a host scalar beside another device.
  [[nodiscard]] Tensor on_device(const Tensor& input) const;

 private:
  void check_memory(int index) const;

  const Call& call_;
  c10::Device device_ = c10::kCPU;
  c10::OptionalDeviceGuard guard_;
};

}  // namespace fusewise::ops
