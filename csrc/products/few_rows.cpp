#include "products/few_rows.h"

#include <ATen/autocast_mode.h>

#include "cuda/decode/few_rows.h"
#include "cuda/tuning.h"
#include "products/kernel_operands.h"
#include "tensor/plan_builder.h"

namespace fusewise::products {
namespace {

// The kernel's arguments, and the tensors that it will fill.
class FewRowsCall {
 public:
  explicit FewRowsCall(const Tensor& x) : x_(x), rows_(as_rows(x)) {
    call_.rows = int(rows_.size(0));
    call_.depth = int(rows_.size(1));
    call_.x = matrix_of(rows_);
  }

  // Each of these says whether the kernel takes what it is given.

  [[nodiscard]] bool takes_x() const { return is_matrix(rows_); }

  bool add_norm(const Norm& norm, const OptionalTensor& addend) {
    if (!cuda::tuning::normalizes_few_rows(call_.rows, call_.depth)) return false;
    call_.normalizes = true;
    call_.norm = norm.options(x_.scalar_type());
    if (norm.weight) {
      if (!is_constant(*norm.weight) || !is_usable_bias(*norm.weight, x_, call_.depth))
        return false;
      call_.norm_weight = matrix_of(*norm.weight);
    }
    if (!addend) return true;
    if (addend->sizes() != x_.sizes()) return false;
    addend_ = as_rows(*addend);
    if (!is_matrix(addend_)) return false;
    call_.addend = matrix_of(addend_);
    return true;
  }

  bool add_layer(const Tensor& weight, const Tensor& bias) {
    if (call_.layer_count == cuda::kMostFewRowLayers || !is_matrix(weight)) return false;
    const int64_t columns = weight.size(0);
    const bool takes_bias = !bias.defined() || (is_constant(bias) && bias.dim() == 1 &&
                                                bias.size(0) == columns && bias.is_contiguous());
    if (columns > kLargestSize || !takes_bias) return false;
    call_.layers[call_.layer_count++] = {matrix_of(weight), matrix_of(bias), {}, int(columns)};
    return true;
  }

  // Of two layers, or of a packed one.
  bool add_gated(at::TensorList weights, at::TensorList biases, const Gate& gate) {
    const bool packed = weights.size() == 1;
    if (weights.size() > 2 || weights[0].dim() != 2 ||
        weights[0].sizes() != weights.back().sizes() || (packed && weights[0].size(0) % 2 != 0)) {
      return false;
    }
    const GateCall checked(gate, x_, packed ? Tensor() : x_);
    if (!checked.fits()) return false;
    call_.is_gated = true;
    call_.activation = checked.activation();
    call_.gate = checked.settings().options.as<float>();
    const Operands matrices = checked.operands(weights, 0);
    const Operands vectors =
        packed && !biases[0].defined() ? Operands{} : checked.operands(biases, 0);
    return add_layer(matrices[0], vectors[0]) && add_layer(matrices[1], vectors[1]);
  }

  std::vector<Tensor> launch(bool reads_early) {
    call_.reads_early = reads_early;
    std::vector<Tensor> results;
    const auto made = [&](int64_t columns) {
      c10::DimVector sizes(x_.sizes());
      sizes.back() = columns;
      results.push_back(at::empty(sizes, x_.options()));
      return cuda::Matrix{static_cast<char*>(results.back().mutable_data_ptr()), 2 * columns};
    };
    for (int i = 0; i < (call_.is_gated ? 1 : call_.layer_count); ++i) {
      call_.layers[i].result = made(call_.layers[i].columns);
    }
    if (addend_.defined()) call_.sum = made(call_.depth);
#ifdef FUSEWISE_WITH_CUDA
    cuda::launch_few_rows(call_, ops::engine_dtype(x_.scalar_type()),
                          ops::current_stream(x_.device()));
#endif
    return results;
  }

 private:
  [[nodiscard]] bool is_constant(const Tensor& tensor) const {
    return is_plain(tensor, x_) && !(tensor.requires_grad() && at::GradMode::is_enabled());
  }

  [[nodiscard]] bool is_matrix(const Tensor& tensor) const {
    return is_constant(tensor) && tensor.dim() == 2 && tensor.size(1) == call_.depth &&
           is_aligned(tensor);
  }

  const Tensor& x_;
  Tensor rows_;
  Tensor addend_;
  cuda::FewRows call_;
};

bool has_few_rows(const Tensor& x, at::TensorList weights) {
  if (!is_narrow_on_gpu(x) || x.size(-1) > kLargestSize) return false;
  const int64_t rows = x.numel() / x.size(-1);
  if (rows > cuda::kMostFewRows) return false;
  int64_t bytes = 0;
  for (const Tensor& weight : weights) bytes += 2 * weight.numel();
  const bool is_cast = at::autocast::is_autocast_enabled(at::kCUDA) &&
                       at::autocast::get_autocast_dtype(at::kCUDA) != x.scalar_type();
  return cuda::tuning::multiplies_few_rows(rows, bytes) && !is_cast &&
         !c10::impl::dispatch_mode_enabled() && !x._fw_grad(/*level=*/0).defined();
}

bool has_kernel() {
#ifdef FUSEWISE_WITH_CUDA
  return cuda::has_few_rows_kernel();
#else
  return false;
#endif
}

}  // namespace

RowOptions<float> Norm::options(at::ScalarType dtype) const {
  return RowOptions<double>{.eps = eps,
                            .weight_offset = weight_offset,
                            .dtype = ops::engine_dtype(dtype),
                            .rounds_before_weight = round_before_weight}
      .as<float>();
}

std::optional<std::vector<Tensor>> few_rows(const Tensor& x, at::TensorList weights,
                                            c10::ArrayRef<OptionalTensor> biases, const Gate* gate,
                                            const std::optional<Norm>& norm,
                                            const OptionalTensor& addend, bool reads_early) {
  if (!has_few_rows(x, weights)) return {};
  TORCH_CHECK(!weights.empty() && biases.size() <= weights.size() && (norm || !addend),
              "fusewise: few_rows has the wrong number of operands");
  const c10::DeviceGuard on_its_device(x.device());
  FewRowsCall call(x);
  if (!has_kernel() || !call.takes_x() || (norm && !call.add_norm(*norm, addend))) return {};
  std::vector<Tensor> vectors(weights.size());
  for (size_t i = 0; i < biases.size(); ++i) vectors[i] = biases[i].value_or(Tensor());
  if (gate) {
    if (!call.add_gated(weights, vectors, *gate)) return {};
  } else {
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!call.add_layer(weights[i], vectors[i])) return {};
    }
  }
  return call.launch(reads_early);
}

}  // namespace fusewise::products
