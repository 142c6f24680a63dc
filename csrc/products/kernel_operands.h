// What our own kernels for matrix products require of their operands, and how they take them.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include "cuda/gemm/gate_gemm.h"
#include "math/elementwise/table.h"
#include "products/gate.h"
#include "tensor/device_context.h"

namespace fusewise::products {

// Such a kernel goes past the dispatcher, so nothing there may have a say. Modes are asked about
// only before a launch, since a checkpoint must save the same tensors with and without one.
inline bool is_plain(const Tensor& tensor, const Tensor& like) {
  return tensor.is_cuda() && tensor.device() == like.device() && tensor.dtype() == like.dtype() &&
         tensor.layout() == at::kStrided && (tensor.key_set() & at::kTensorSubclassLike).empty() &&
         !tensor.is_nested() && !tensor.is_neg() && !tensor._is_zerotensor();
}

inline bool is_narrow_on_gpu(const Tensor& tensor) {
  const bool is_narrow = tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
  return is_narrow && is_plain(tensor, tensor) && tensor.dim() > 0 && tensor.numel() > 0;
}

constexpr int64_t kLargestSize = 1 << 30;  // A kernel's indices are ints, and overshoot.
constexpr int64_t kElements = cuda::kGemmAlignment / 2;

inline bool is_aligned(const Tensor& matrix) {
  const int64_t rows = matrix.size(0), columns = matrix.size(1), stride = matrix.stride(0);
  // Libraries that shard or offload weights free a storage and keep its tensor.
  const int64_t end = matrix.storage_offset() + (rows - 1) * stride + columns;
  const int64_t bytes = matrix.element_size(), pack = cuda::kGemmAlignment / bytes;
  return matrix.numel() > 0 && matrix.stride(1) == 1 && stride >= columns && stride % pack == 0 &&
         columns % pack == 0 && matrix.storage().nbytes() >= size_t(bytes * end) &&
         reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % cuda::kGemmAlignment == 0;
}

inline bool is_usable_bias(const Tensor& bias, const Tensor& like, int64_t columns) {
  return is_plain(bias, like) && bias.dim() == 1 && bias.size(0) == columns &&
         is_aligned(bias.unsqueeze(0));
}

// A bias is the same in every row.
inline cuda::Matrix matrix_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          tensor.dim() == 1 ? 0 : tensor.element_size() * tensor.stride(0)};
}

// The two operands of a gate, in the order of its formula: the activated one first.
using Operands = std::array<Tensor, 2>;

// A call of a gate, checked by its op. While it lives, the device of x is the current one.
class GateCall {
 public:
  GateCall(const Gate& gate, const Tensor& x, const Tensor& second)
      : stack_(gate.arguments(x, second)),
        call_{gate.op(), stack_},
        context_(call_),
        is_biased_(gate.is_biased()) {
    if (!gate.is_along_rows(x)) return;
    settings_ = gate.op().parse(call_).settings;
    const c10::IValue& out_dtype = gate.option("out_dtype");
    fits_ = !settings_.interleaved &&
            (out_dtype.isNone() || out_dtype.toScalarType() == x.scalar_type());
    fits_ = fits_ && !(is_biased_ && gate.option("round_steps").toBool());
  }

  [[nodiscard]] bool fits() const { return fits_; }
  [[nodiscard]] const ops::Settings& settings() const { return settings_; }
  [[nodiscard]] int activation() const { return kFirstActLike[settings_.row]; }
  [[nodiscard]] Stream stream() const { return context_.stream(); }

  // Of two matrices, or of one that is packed along `dim`.
  [[nodiscard]] Operands operands(at::TensorList matrices, int64_t dim) const {
    if (is_biased_) return {matrices[0], Tensor()};
    Operands two{matrices.front(), matrices.back()};
    if (matrices.size() == 1) {
      const int64_t half = two[0].size(dim) / 2;
      two = {two[0].narrow(dim, 0, half), two[0].narrow(dim, half, half)};
    }
    if (settings_.swap) std::swap(two[0], two[1]);
    return two;
  }

  [[nodiscard]] cuda::GateOperands for_kernel(int64_t rows, const Operands& values,
                                              const Tensor& product, const Operands& grads) const {
    return {int(rows),
            int(values[0].size(-1)),
            matrix_of(values[0]),
            matrix_of(values[1]),
            matrix_of(product),
            matrix_of(grads[0]),
            matrix_of(grads[1]),
            form(),
            activation(),
            settings_.options.as<float>()};
  }

  [[nodiscard]] Tensor empty(int64_t rows, int64_t columns) const {
    // Through the dispatcher, where a capture learns which tensors a call has made.
    return at::empty({rows, columns}, call_.tensor(0)->options());
  }

  // As many matrices of this size as the gate takes, or one that packs them.
  [[nodiscard]] std::vector<Tensor> empty_arguments(int64_t rows, int64_t columns) const {
    if (is_biased_) return {empty(rows, columns)};
    if (!call_.tensor(1)) return {empty(rows, 2 * columns)};
    return {empty(rows, columns), empty(rows, columns)};
  }

 private:
  [[nodiscard]] cuda::GateForm form() const {
    using enum cuda::GateForm;
    if (is_biased_) return Biased;
    if (settings_.options.rounds_steps) return Rounded;
    return settings_.options.limit_at == Limit::None ? Plain : Clamped;
  }

  Stack stack_;
  ops::Call call_;
  ops::DeviceContext context_;
  bool is_biased_;
  ops::Settings settings_;
  bool fits_ = false;
};

}  // namespace fusewise::products
