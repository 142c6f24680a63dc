#include "tensor/device_context.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/stable/c/shim.h>

#include "call/checks.h"
#include "cpu/engine.h"
#include "tensor/overlap.h"

#ifdef FUSEWISE_WITH_CUDA
#include "cuda/engine.h"
#endif

// at::parallel_for is a template, and silently serial unless the caller is built with OpenMP.
void fusewise::cpu::parallel_for(int64_t count, int64_t grain,
                                 const std::function<void(int64_t, int64_t)>& body) {
  using Body = std::function<void(int64_t, int64_t)>;
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  const auto status = torch_parallel_for(0, count, grain, call, const_cast<Body*>(&body));
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "fusewise: a CPU kernel failed");
}

namespace fusewise::ops {
namespace {

Footprint footprint(const Tensor& tensor) {
  return {reinterpret_cast<uintptr_t>(tensor.const_data_ptr()),
          tensor.element_size(),
          {tensor.sizes().data(), tensor.sizes().size()},
          {tensor.strides().data(), tensor.strides().size()}};
}

// Libraries that shard or offload weights free a storage and keep its tensor.
void check_storage(const Call& call, const char* name, const Tensor& tensor) {
  if (tensor.is_meta() || tensor.numel() == 0) return;
  int64_t elements = tensor.storage_offset() + 1;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) elements += (sizes[d] - 1) * strides[d];
  const auto needed = size_t(elements * tensor.element_size());
  if (tensor.storage().nbytes() >= needed) return;
  fail(call, name, " has a storage of ", tensor.storage().nbytes(),
       " bytes, but its elements need ", needed, "; it may have been freed or offloaded");
}

}  // namespace

DeviceContext::DeviceContext(const Call& call) : call_(call) {
  const char* first = nullptr;
  const auto join = [&](const char* name, const Tensor& tensor) {
    if (!first) {
      first = name;
      device_ = tensor.device();
    } else if (tensor.device() != device_) {
      fail(call, name, " is on ", tensor.device(), ", but must be on ", device_, " like ", first);
    }
  };
  for (int i = 0; i < call.op.inputs(); ++i) {
    const Tensor* input = call.tensor(i);
    const OperandInfo& info = call.op.input(i);
    if (!input) continue;
    if (info.role == Role::Data || !is_host_scalar(*input)) join(info.name, *input);
    check_storage(call, info.name, *input);
  }
  if (!first) first = call.op.input(0).name;
  for (int r = 0; r < int(call.outs.size()); ++r) {
    join(call.op.result(r).name, call.outs[r].toTensor());
    check_storage(call, call.op.result(r).name, call.outs[r].toTensor());
  }
  if (device_.is_cuda()) guard_.reset_device(device_);
}

const Engine& DeviceContext::engine() const {
#ifdef FUSEWISE_WITH_CUDA
  if (device_.is_cuda()) return cuda::engine();
#endif
  return cpu::engine();
}

Stream current_stream(c10::Device device) {
  if (!device.is_cuda()) return nullptr;
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).native_handle();
}

// Straight from the allocator: a second trip through the dispatcher would show in a call's cost.
Tensor DeviceContext::empty(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                            ScalarType dtype) const {
  if (!computes()) return at::detail::empty_strided_symint_meta(shape, strides, dtype);
  const c10::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape);
  const c10::IntArrayRef steps = c10::asIntArrayRefUnchecked(strides);
  if (is_cpu()) return at::detail::empty_strided_cpu(sizes, steps, dtype);
  return at::detail::empty_strided_generic(sizes, steps,
                                           at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

Tensor DeviceContext::empty(c10::SymIntArrayRef shape, ScalarType dtype) const {
  return empty(shape, dense_strides(shape, row_major(int64_t(shape.size()))), dtype);
}

Tensor DeviceContext::result(int index, c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                             ScalarType dtype) const {
  if (call_.outs.empty()) return empty(shape, strides, dtype);
  const Tensor& out = call_.outs[index].toTensor();
  check_out(call_, index, shape, dtype);
  if (computes() && out.numel() > 0) check_memory(index);
  return out;
}

Tensor DeviceContext::empty_gradient(const Tensor& input, const Order& order) const {
  const c10::SymIntArrayRef shape = input.sym_sizes();
  return empty(shape, strides_like(&input, shape, order), input.scalar_type());
}

// A kernel fills it: a copy from the host would synchronise, and cannot be part of a CUDA graph.
Tensor DeviceContext::on_device(const Tensor& input) const {
  if (is_cpu() || !is_host_scalar(input)) return input;
  return at::scalar_tensor(input.item(), input.options().device(device_));
}

void DeviceContext::check_memory(int index) const {
  const Tensor& out = call_.outs[index].toTensor();
  const char* const name = call_.op.result(index).name;
  // A copy-on-write tensor shares its memory only until it is written.
  static_cast<void>(out.mutable_data_ptr());
  const Footprint written = footprint(out);
  if (!out.is_non_overlapping_and_dense() && overlaps_itself(written)) {
    fail(call_, name, " has shape ", out.sizes(), " and strides ", out.strides(),
         ", but its elements must not share memory");
  }
  for (int i = 0; i < call_.op.inputs(); ++i) {
    const Tensor* input = call_.tensor(i);
    if (!input || input->numel() == 0 || input->device() != device_) continue;
    const Footprint read = footprint(*input);
    if (coincide(written, read) || !overlap(written, read)) continue;
    fail(call_, name, " overlaps part of ", call_.op.name_of(i),
         ", but must be the very same elements or apart");
  }
  for (int other = 0; other < index; ++other) {
    if (!overlap(written, footprint(call_.outs[other].toTensor()))) continue;
    fail(call_, name, " overlaps ", call_.op.result(other).name, ", but must be apart");
  }
}

}  // namespace fusewise::ops
