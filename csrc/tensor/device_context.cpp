#include "tensor/device_context.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/stable/c/shim.h>

#include "cpu/engine.h"
#include "dispatch/checks.h"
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

}  // namespace

DeviceContext::DeviceContext(const Call& call, HostScalars host_scalars) : call_(call) {
  const std::string* first = nullptr;
  const auto join = [&](const std::string& name, const Tensor& tensor) {
    if (!first) {
      first = &name;
      device_ = tensor.device();
    } else if (tensor.device() != device_) {
      fail(call, name, " is on ", tensor.device(), ", but must be on ", device_, " like ", *first);
    }
  };
  for (int i = 0; i < call.op.inputs(); ++i) {
    const Tensor* input = call.tensor(i);
    if (input && (host_scalars == HostScalars::Refused || !is_host_scalar(*input))) {
      join(call.op.name_of(i), *input);
    }
  }
  if (!first) first = &call.op.name_of(0);
  for (size_t i = 0; i < call.outs.size(); ++i) {
    join(call.op.signature().outs[i], call.outs[i].toTensor());
  }
  if (device_.is_cuda()) guard_.reset_device(device_);
}

const Engine& DeviceContext::engine() const {
#ifdef FUSEWISE_WITH_CUDA
  if (device_.is_cuda()) return cuda::engine();
#endif
  return cpu::engine();
}

Stream DeviceContext::stream() const {
  if (!device_.is_cuda()) return nullptr;
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device_).native_handle();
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
  const std::string& name = call_.op.signature().outs[index];
  check_shape(call_, name, out, shape);
  if (out.scalar_type() != dtype) {
    fail(call_, name, " is ", dtype_name(out.scalar_type()), ", but must be ", dtype_name(dtype),
         " like the result", index == 0 ? "; out_dtype= changes that" : "");
  }
  if (computes() && out.numel() > 0) check_memory(index);
  return out;
}

Tensors DeviceContext::fill_unwanted(Tensors gradients) const {
  for (Tensor& gradient : gradients) {
    if (!gradient.defined()) gradient = empty({c10::SymInt(0)}, at::kFloat);
  }
  return gradients;
}

void DeviceContext::check_memory(int index) const {
  const Tensor& out = call_.outs[index].toTensor();
  const std::vector<std::string>& names = call_.op.signature().outs;
  const Footprint written = footprint(out);
  if (!out.is_non_overlapping_and_dense() && overlaps_itself(written)) {
    fail(call_, names[index], " has shape ", out.sizes(), " and strides ", out.strides(),
         ", but its elements must not share memory");
  }
  for (int i = 0; i < call_.op.inputs(); ++i) {
    const Tensor* input = call_.tensor(i);
    if (!input || input->numel() == 0 || input->device() != device_) continue;
    const Footprint read = footprint(*input);
    if (coincide(written, read) || !overlap(written, read)) continue;
    fail(call_, names[index], " overlaps part of ", call_.op.name_of(i),
         ", but must be the very same elements or apart");
  }
  for (int other = 0; other < index; ++other) {
    if (!overlap(written, footprint(call_.outs[other].toTensor()))) continue;
    fail(call_, names[index], " overlaps ", names[other], ", but must be apart");
  }
}

}  // namespace fusewise::ops
