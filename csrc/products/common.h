// What the nodes share.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include "call/op.h"
#include "products/products.h"

namespace fusewise::products {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline c10::OperatorHandle op_named(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("fusewise::" + name).c_str(), "");
}

// A node sees only the tensors that are there. This tells them apart again in backward.
class Present {
 public:
  explicit Present(const std::vector<OptionalTensor>& given) {
    for (size_t i = 0; i < given.size(); ++i) {
      if (const OptionalTensor& tensor = given[i]) {
        tensors_.push_back(*tensor);
        places_.push_back(int64_t(i));
      }
    }
  }

  [[nodiscard]] at::TensorList tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<int64_t>& places() const { return places_; }

 private:
  std::vector<Tensor> tensors_;
  std::vector<int64_t> places_;
};

// Function::apply would count each element of a bare vector as an argument.
template <class T>
struct Constants {
  const std::vector<T>& values;
};

inline c10::IValue as_list(const Stack& values) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const c10::IValue& value : values) list.push_back(value);
  return list;
}

// All dimensions but the last as one.
inline Tensor as_rows(const Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  return tensor.reshape_symint(
      {c10::multiply_integers(sizes.slice(0, sizes.size() - 1)), sizes.back()});
}

// The reverse, with the leading dimensions of `like`. The result counts as no view.
inline Tensor from_rows(const Tensor& rows, const Tensor& like) {
  if (like.dim() == 2) return rows;
  c10::SymDimVector sizes(like.sym_sizes());
  sizes.back() = rows.sym_size(1);
  return at::_unsafe_view_symint(rows, sizes);
}

// As in ATen's linear, what is saved of a strided batch is a copy.
inline Tensor as_saved(const Tensor& x) { return x.dim() > 2 ? x.contiguous() : x; }

// What a weight's gradient should be like, or autograd would copy it. A node keeps it as a number.
enum GradientForm : uint8_t { kRowMajor = 1, kWide = 2 };

inline int64_t gradient_form(const Tensor& weight) {
  const auto& node = weight.grad_fn();
  const bool is_narrowed = weight.is_cuda() && weight.element_size() == 2 && node &&
                           node->input_metadata(weight.output_nr()).dtype() == at::kFloat;
  return (weight.sym_stride(1) == 1 ? kRowMajor : 0) | (is_narrowed ? kWide : 0);
}

}  // namespace fusewise::products
