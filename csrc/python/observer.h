// Sees every op of a call that is being captured, before it runs.
//
// It stops the ops that a CUDA graph cannot hold before they spoil the capture, and notes the
// memory that the graph will use. A dispatch mode could too, but ATen and our products choose other
// kernels under one. This is a dispatch key that only its thread includes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

#include <unordered_map>

namespace fusewise::python {

class Observer {
 public:
  // Unless it `may_draw`, a random op is refused.
  Observer(c10::Device device, bool may_draw) : device_(device), may_draw_(may_draw) {}

  // One runs at a time in a process. `host` has the methods `condition`, which reads a bool tensor
  // of the device, and `constant`, which gives a tensor of the host on the device.
  void start(pybind11::object host);
  void stop();

  // Why it stopped an op. The code that it watches may have swallowed the error.
  [[nodiscard]] const std::optional<std::string>& refusal() const { return refusal_; }
  [[nodiscard]] bool draws() const { return draws_; }

  // Of the storages that the ops used and did not make, those that are still alive. Each is a
  // tensor of bytes, and comes with whether it was written.
  [[nodiscard]] std::vector<std::pair<at::Tensor, bool>> outside() const;
  [[nodiscard]] bool has_made(const at::Tensor& tensor) const;

  static void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack);

 private:
  struct Use {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It keeps the address from being reused.
    size_t number;                                      // In the order of first use.
    bool is_made = false;
    bool is_written = false;
  };

  [[noreturn]] void refuse(const std::string& reason);
  // Calls `body` with the use of each storage in the value.
  void note(const c10::IValue& value, c10::function_ref<void(Use&)> body);
  void check(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  [[nodiscard]] bool is_on_device(const c10::IValue& value) const;
  pybind11::object ask_host(const char* method, const at::Tensor& tensor);

  c10::Device device_;
  bool may_draw_;
  bool draws_ = false;
  pybind11::object host_;
  std::optional<std::string> refusal_;
  std::unordered_map<const c10::StorageImpl*, Use> uses_;
};

}  // namespace fusewise::python
