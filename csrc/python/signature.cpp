#include "python/signature.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bit>

namespace fusewise::python {
namespace {

class Signature {
 public:
  Signature() {
    // Autocast, inference mode, tracing, torch.func, dispatch modes and unfused() are all keys.
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    put(keys.included_.raw_repr(), keys.excluded_.raw_repr(), at::GradMode::is_enabled(),
        at::autocast::get_autocast_dtype(at::kCPU), at::autocast::get_autocast_dtype(at::kCUDA),
        torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr);
  }

  bool add(PyObject* value) {
    if (THPVariable_CheckExact(value)) return add(THPVariable_Unpack(value));
    if (value == Py_None || PyBool_Check(value)) return put(Tag::Singleton, intptr_t(value));
    if (THPDtype_Check(value)) return put(Tag::Singleton, intptr_t(value));
    if (PyFloat_CheckExact(value)) {
      return put(Tag::Float, std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
    }
    if (PyLong_CheckExact(value)) {
      int overflow = 0;
      return put(Tag::Integer, PyLong_AsLongLongAndOverflow(value, &overflow)) && overflow == 0;
    }
    if (!PyTuple_Check(value)) return false;
    put(Tag::Tuple, PyTuple_GET_SIZE(value));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
      if (!add(PyTuple_GET_ITEM(value, i))) return false;
    }
    return true;
  }

  [[nodiscard]] pybind11::bytes bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size_in_bytes()};
  }

 private:
  enum class Tag : uint8_t { Tensor, Singleton, Float, Integer, Tuple };

  bool add(const at::Tensor& tensor) {
    const bool is_dense = tensor.layout() == at::kStrided && !tensor.is_nested();
    if (!is_dense || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return false;
    put(Tag::Tensor, tensor.key_set().raw_repr(), tensor.scalar_type(), tensor.device().index(),
        tensor.requires_grad(), tensor.dim());
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
    return true;
  }

  bool put(auto... words) {
    words_.append({int64_t(words)...});
    return true;
  }

  c10::SmallVector<int64_t, 96> words_;
};

}  // namespace

pybind11::object signature(const pybind11::tuple& operands) {
  Signature found;
  return found.add(operands.ptr()) ? pybind11::object(found.bytes()) : pybind11::none();
}

}  // namespace fusewise::python
