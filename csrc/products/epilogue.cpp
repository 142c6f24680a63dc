#include "products/epilogue.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>

#include "cuda/common/launch.h"
#include "cuda/gemm/gate_gemm.h"
#include "cuda/tuning.h"
#include "math/elementwise/table.h"
#include "tensor/device_context.h"
#include "tensor/plan_builder.h"

namespace fusewise::products {
namespace {

#ifdef FUSEWISE_CUTLASS
constexpr bool kHasKernels = true;
#else
constexpr bool kHasKernels = false;
#endif

std::atomic<std::optional<bool>> forced_epilogue;

// The kernel goes past the dispatcher, so nothing there may have a say. Modes are asked about only
// before a launch, since a checkpoint must save the same tensors with and without one.
bool is_plain(const Tensor& tensor, const Tensor& like) {
  return tensor.is_cuda() && tensor.device() == like.device() && tensor.dtype() == like.dtype() &&
         tensor.layout() == at::kStrided && (tensor.key_set() & at::kTensorSubclassLike).empty() &&
         !tensor.is_nested() && !tensor.is_neg() && !tensor._is_zerotensor();
}

bool has_kernel_for(const Tensor& tensor) {
  const bool is_narrow = tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
  return kHasKernels && is_narrow && is_plain(tensor, tensor) && tensor.dim() > 0 &&
         tensor.numel() > 0;
}

bool is_chosen(Direction direction, const Gate& gate, int64_t rows, int64_t columns,
               int64_t depth) {
  constexpr int64_t kLargestSize = 1 << 30;  // The kernel's indices are ints, and overshoot.
  return std::max({rows, columns, depth}) <= kLargestSize &&
         forced_epilogue.load().value_or(cuda::tuning::gates_in_product(
             direction == Direction::Backward, gate.is_biased(),
             gate.option("round_steps").toBool(), rows, columns, depth));
}

constexpr int64_t kElements = cuda::kGemmAlignment / 2;

bool is_aligned(const Tensor& matrix) {
  const int64_t rows = matrix.size(0), columns = matrix.size(1), stride = matrix.stride(0);
  // Libraries that shard or offload weights free a storage and keep its tensor.
  const int64_t end = matrix.storage_offset() + (rows - 1) * stride + columns;
  return matrix.numel() > 0 && matrix.stride(1) == 1 && stride >= columns &&
         stride % kElements == 0 && columns % kElements == 0 &&
         matrix.storage().nbytes() >= size_t(2 * end) &&
         reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % cuda::kGemmAlignment == 0;
}

bool is_usable_bias(const Tensor& bias, const Tensor& like, int64_t columns) {
  return is_plain(bias, like) && bias.dim() == 1 && bias.size(0) == columns &&
         is_aligned(bias.unsqueeze(0));
}

// A bias is the same in every row.
cuda::Matrix matrix_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          tensor.dim() == 1 ? 0 : 2 * tensor.stride(0)};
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
        dtype_(x.scalar_type()),
        is_biased_(gate.is_biased()) {
    if (!gate.is_along_rows(x)) return;
    settings_ = gate.op().parse(call_).settings;
    const c10::IValue& out_dtype = gate.option("out_dtype");
    fits_ = !settings_.interleaved && (out_dtype.isNone() || out_dtype.toScalarType() == dtype_);
    fits_ = fits_ && !(is_biased_ && gate.option("round_steps").toBool());
    if constexpr (kHasKernels) fits_ = fits_ && cuda::is_sm90();
  }

  [[nodiscard]] bool fits() const { return fits_; }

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

  template <Direction kDirection>
  void launch(const Tensor& x, const Tensor& weight, const Operands& values, const Tensor& product,
              const Operands& grads = {}) const {
    const cuda::GateGemm gemm{
        int(x.size(1)),
        matrix_of(x),
        matrix_of(weight),
        {int(x.size(0)), int(values[0].size(-1)), matrix_of(values[0]), matrix_of(values[1]),
         matrix_of(product), matrix_of(grads[0]), matrix_of(grads[1]), form(),
         kFirstActLike[settings_.row], settings_.options.as<float>()}};
    if constexpr (kHasKernels) {
      cuda::launch_gate_gemm<kDirection>(gemm, ops::engine_dtype(dtype_), context_.stream());
    }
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
  at::ScalarType dtype_;
  bool is_biased_;
  ops::Settings settings_;
  bool fits_ = false;
};

}  // namespace

bool may_gate_in_forward(const Tensor& x, int64_t columns, const Gate& gate) {
  if (!has_kernel_for(x) || columns % kElements != 0 ||
      !is_chosen(Direction::Forward, gate, x.numel() / x.size(-1), columns, x.size(-1))) {
    return false;
  }
  // A build for several cards has the kernel, but only one kind can run it.
  const c10::DeviceGuard on_its_device(x.device());
  if constexpr (kHasKernels) return cuda::is_sm90();
  return false;
}

bool is_dense_weight(const Tensor& weight) {
  return is_plain(weight, weight) && weight.dim() == 2 && weight.is_contiguous() &&
         weight.size(0) % kElements == 0 && weight.size(1) % kElements == 0;
}

std::optional<GateResults> gate_in_forward(const Tensor& x, at::TensorList weights,
                                           const Tensor& bias, const Gate& gate,
                                           bool keeps_arguments) {
  TORCH_CHECK(weights.size() == 1 || weights.size() == 2,
              "fusewise: a gate has one or two weights");
  const auto is_usable = [&](const Tensor& weight) {
    return is_plain(weight, x) && weight.dim() == 2 && weight.sizes() == weights[0].sizes() &&
           weight.size(1) == x.size(-1) && is_aligned(weight);
  };
  if (!has_kernel_for(x) || !std::ranges::all_of(weights, is_usable)) return {};
  const bool packed = weights.size() == 1 && !gate.is_biased();
  if (packed && weights[0].size(0) % 2 != 0) return {};
  const int64_t columns = weights[0].size(0) / (packed ? 2 : 1);
  if (!may_gate_in_forward(x, columns, gate) || c10::impl::dispatch_mode_enabled()) return {};

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor rows = as_rows(x);
  if (!is_aligned(rows) || (gate.is_biased() && !is_usable_bias(bias, x, columns))) return {};
  // The gate's arguments are not made yet, so tensors that its checks accept stand for them.
  const GateCall call =
      gate.is_biased() ? GateCall(gate, bias, bias) : GateCall(gate, x, packed ? Tensor() : x);
  if (!call.fits()) return {};

  GateResults results{call.empty(rows.size(0), columns), {}};
  Operands values{results.product, Tensor()};
  if (keeps_arguments) {
    results.arguments = call.empty_arguments(rows.size(0), columns);
    values = call.operands(results.arguments, 1);
  }
  if (gate.is_biased()) {
    values = {bias, keeps_arguments ? values[0] : Tensor()};
    call.launch<Direction::Forward>(rows, weights[0], values, results.product);
  } else {
    const Operands matrices = call.operands(weights, 0);
    at::mm_out(values[0], rows, matrices[0].t());
    call.launch<Direction::Forward>(rows, matrices[1], values, results.product);
  }
  for (Tensor& argument : results.arguments) argument = from_rows(argument, x);
  return results;
}

std::optional<GateResults> gate_in_backward(const Tensor& grad, const Tensor& weight,
                                            const Tensor& x, const Tensor& second, const Gate& gate,
                                            bool wants_product) {
  if (!has_kernel_for(grad) || !is_plain(weight, weight) || !is_plain(x, grad)) return {};
  if (c10::impl::dispatch_mode_enabled() || grad._fw_grad(/*level=*/0).defined()) return {};
  if (grad.dim() != 2 || weight.dim() != 2 || weight.size(0) != grad.size(1)) return {};
  const int64_t columns = weight.size(1), width = second.defined() ? columns : 2 * columns;
  if (x.dim() == 0 || x.size(-1) != width || x.numel() != grad.size(0) * width) return {};
  if (!is_chosen(Direction::Backward, gate, grad.size(0), columns, grad.size(1))) return {};

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const bool has_up = second.defined() && !gate.is_biased();
  if (has_up && !(is_plain(second, grad) && second.sizes() == x.sizes())) return {};
  if (gate.is_biased() && !is_usable_bias(second, grad, columns)) return {};
  const GateCall call(gate, x, second);
  if (!call.fits() || !is_aligned(grad)) return {};

  const Tensor matrix = weight.to(grad.options());  // As autocast did in forward.
  std::vector<Tensor> arguments{as_rows(x)};
  if (has_up) arguments.push_back(as_rows(second));
  Operands values = call.operands(arguments, 1);
  if (!is_aligned(matrix) || !is_aligned(values[0])) return {};
  if (gate.is_biased()) {
    values[1] = second;
  } else if (!is_aligned(values[1])) {
    return {};
  }

  GateResults results{wants_product ? call.empty(grad.size(0), columns) : Tensor(),
                      call.empty_arguments(grad.size(0), columns)};
  call.launch<Direction::Backward>(grad, matrix, values, results.product,
                                   call.operands(results.arguments, 1));
  for (Tensor& argument : results.arguments) argument = from_rows(argument, x);
  return results;
}

void force_epilogue(std::optional<bool> used) { forced_epilogue = used; }

}  // namespace fusewise::products
