#include "products/epilogue.h"

#include <c10/core/DeviceGuard.h>

#include <atomic>

#include "cuda/common/launch.h"
#include "cuda/tuning.h"
#include "products/kernel_operands.h"
#include "tensor/plan_builder.h"

namespace fusewise::products {
namespace {

#ifdef FUSEWISE_CUTLASS
constexpr bool kHasKernels = true;
#else
constexpr bool kHasKernels = false;
#endif

std::atomic<std::optional<bool>> forced_epilogue;

bool has_kernel_for(const Tensor& tensor) {
  if (!is_narrow_on_gpu(tensor)) return false;
  // A build for several cards has the kernel, but only one kind can run it.
  const c10::DeviceGuard on_its_device(tensor.device());
  if constexpr (kHasKernels) return cuda::is_sm90();
  return false;
}

bool is_chosen(Direction direction, const Gate& gate, int64_t rows, int64_t columns,
               int64_t depth) {
  return std::max({rows, columns, depth}) <= kLargestSize &&
         forced_epilogue.load().value_or(cuda::tuning::gates_in_product(
             direction == Direction::Backward, gate.is_biased(),
             gate.option("round_steps").toBool(), rows, columns, depth));
}

template <Direction kDirection>
void launch(const GateCall& call, const Tensor& x, const Tensor& weight, const Operands& values,
            const Tensor& product, const Operands& grads = {}) {
  const cuda::GateGemm gemm{int(x.size(1)), matrix_of(x), matrix_of(weight),
                            call.for_kernel(x.size(0), values, product, grads)};
  if constexpr (kHasKernels) {
    cuda::launch_gate_gemm<kDirection>(gemm, ops::engine_dtype(x.scalar_type()), call.stream());
  }
}

}  // namespace

bool may_gate_in_forward(const Tensor& x, int64_t columns, const Gate& gate) {
  return has_kernel_for(x) && columns % kElements == 0 &&
         is_chosen(Direction::Forward, gate, x.numel() / x.size(-1), columns, x.size(-1));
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
    launch<Direction::Forward>(call, rows, weights[0], values, results.product);
  } else {
    const Operands matrices = call.operands(weights, 0);
    at::mm_out(values[0], rows, matrices[0].t());
    launch<Direction::Forward>(call, rows, matrices[1], values, results.product);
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
  launch<Direction::Backward>(call, grad, matrix, values, results.product,
                              call.operands(results.arguments, 1));
  for (Tensor& argument : results.arguments) argument = from_rows(argument, x);
  return results;
}

void force_epilogue(std::optional<bool> used) { forced_epilogue = used; }

}  // namespace fusewise::products
