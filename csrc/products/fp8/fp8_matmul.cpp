#include "products/fp8/fp8_matmul.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "cuda/fp8/fp8.h"

namespace fusewise::products::fp8 {
namespace {

// (left × left_scale) (right × right_scale)ᵀ + bias
struct ScaledProduct {
  Tensor left, right, left_scale, right_scale;
  OptionalTensor bias = {};
  bool accumulates_fast = false;

  [[nodiscard]] bool is_emulated() const {
    return !left.is_cuda() || TORCH_GUARD_OR_FALSE(left.sym_numel().sym_eq(0));
  }

  [[nodiscard]] Tensor as(at::ScalarType dtype) const {
    if (!is_emulated()) {
      return at::_scaled_mm(left, right.t(), left_scale, right_scale, bias, {}, dtype,
                            accumulates_fast);
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor sums = left.to(at::kFloat).mm(right.to(at::kFloat).t()) * left_scale * right_scale;
    return (bias ? sums + *bias : sums).to(dtype);
  }

  void into(Tensor& out) const {
    if (is_emulated()) return static_cast<void>(out.copy_(as(out.scalar_type())));
    at::_scaled_mm_out(out, left, right.t(), left_scale, right_scale, bias, {}, out.scalar_type(),
                       accumulates_fast);
  }
};

ScaledProduct forward_product(const Rows& x, const Rows& weight, const OptionalTensor& bias) {
  return {x.values,
          weight.values,
          x.scales,
          weight.scales.view({1, -1}),
          bias ? bias->contiguous() : bias,
          /*accumulates_fast=*/true};
}

// Backward's products are ops of ours. Inductor can neither lower `_scaled_mm` with a scale that is
// one element of a larger tensor, nor fill an FP8 tensor.

Tensor product_op(const Tensor& left, const Tensor& right, const Tensor& left_scales,
                  const Tensor& right_scales, bool by_rows, at::ScalarType dtype) {
  const auto used = [&](const Tensor& scales) {
    return by_rows ? scales.contiguous() : scales.as_strided({}, {});
  };
  return ScaledProduct{left.contiguous(), right.contiguous(), used(left_scales), used(right_scales)}
      .as(dtype);
}

Tensor product_meta(const Tensor& left, const Tensor& right, const Tensor&, const Tensor&, bool,
                    at::ScalarType dtype) {
  return at::empty_symint({left.sym_size(0), right.sym_size(0)}, left.options().dtype(dtype));
}

// A bias is the weight of an input that is always 1.
Tensor row_sums_op(const Tensor& values, const Tensor& scales) {
  const Tensor ones = values.new_ones({cuda::kFp8Multiple, values.size(1)});
  return product_op(values, ones, scales, scales.new_ones({1, 1}), false, at::kFloat)
      .select(1, 0)
      .clone(at::MemoryFormat::Contiguous);
}

Tensor row_sums_meta(const Tensor& values, const Tensor& scales) {
  return at::empty_symint({values.sym_size(0)}, scales.options());
}

template <class Left>
Tensor backward_product(const Left& left, const Transposed& right, at::ScalarType dtype) {
  static const auto kOp = op_named("_fp8_product").typed<decltype(product_op)>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return kOp.call(left.values, right.values, left.scales, right.scales, std::is_same_v<Left, Rows>,
                  dtype);
}

}  // namespace

Tensor linear(const Rows& x, const Rows& weight, const OptionalTensor& bias, at::ScalarType dtype) {
  return forward_product(x, weight, bias).as(dtype);
}

void linear_into(Tensor& out, const Rows& x, const Rows& weight, const OptionalTensor& bias) {
  forward_product(x, weight, bias).into(out);
}

Tensor input_gradient(const Rows& grad, const Transposed& weight, at::ScalarType dtype) {
  return backward_product(grad, weight, dtype);
}

Tensor weight_gradient(const Transposed& grad, const Transposed& x, at::ScalarType dtype) {
  return backward_product(grad, x, dtype);
}

Tensor bias_gradient(const Transposed& grad) {
  static const auto kOp = op_named("_fp8_row_sums").typed<decltype(row_sums_op)>();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return kOp.call(grad.values, grad.scales);
}

void refuse_double_backward() {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "fusewise: an FP8 product has no second derivative. For create_graph=True, run the "
              "forward pass under fusewise.unfused().");
}

void define_product_ops(torch::Library& library) {
  library.def(
      "_fp8_product(Tensor left, Tensor right, Tensor left_scales, Tensor right_scales, "
      "bool by_rows, ScalarType dtype) -> Tensor",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, product_op),
      {at::Tag::pt2_compliant_tag});
  library.impl("_fp8_product", torch::dispatch(c10::DispatchKey::Meta, product_meta));
  library.def("_fp8_row_sums(Tensor values, Tensor scales) -> Tensor",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, row_sums_op),
              {at::Tag::pt2_compliant_tag});
  library.impl("_fp8_row_sums", torch::dispatch(c10::DispatchKey::Meta, row_sums_meta));
}

}  // namespace fusewise::products::fp8
