#include "tensor/keep.h"

#include <ATen/ops/empty.h>

#include "call/checks.h"
#include "cuda/dropout/draw.h"
#include "tensor/device_context.h"

#ifdef FUSEWISE_WITH_CUDA
#include <ATen/cuda/CUDAGeneratorImpl.h>
#endif

namespace fusewise::ops {
namespace {

constexpr int64_t kDrawWords = sizeof(cuda::Draw) / sizeof(int64_t);
constexpr int64_t kMostDrawnElements = 1 << 28;  // So that no kernel's launch is split.

#ifdef FUSEWISE_WITH_CUDA
cuda::GeneratorState advance(const std::optional<at::Generator>& given, c10::Device device,
                             uint64_t words) {
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      given, at::cuda::detail::getDefaultCUDAGenerator(device.index()));
  const std::scoped_lock lock(generator->mutex_);
  const at::PhiloxCudaState state = generator->philox_cuda_state(words);
  if (!state.captured_) return {state.seed_.val, state.offset_.val};
  return {0, state.offset_intragraph_, state.seed_.ptr, state.offset_.ptr};
}
#endif

}  // namespace

Tensor draw_keep(c10::IntArrayRef size, double p, ScalarType dtype, c10::Device device,
                 const std::optional<at::Generator>& generator) {
  TORCH_CHECK(p > 0 && p < 1, "fusewise: a dropout's p is ", p, ", but must be between 0 and 1");
#ifdef FUSEWISE_WITH_CUDA
  if (device.is_cuda()) {
    const c10::DeviceGuard on_its_device(device);
    const int64_t elements = std::max<int64_t>(c10::multiply_integers(size), 1);
    const cuda::Draw draw = cuda::plan_draw(elements, int(c10::elementSize(dtype)), p);
    Tensor keep = at::empty({kDrawWords}, at::device(device).dtype(at::kLong));
    cuda::launch_draw(draw, advance(generator, device, cuda::words_of(draw, elements)),
                      static_cast<cuda::Draw*>(keep.mutable_data_ptr()), current_stream(device));
    return keep;
  }
#endif
  return at::empty(size, at::device(device).dtype(dtype)).bernoulli_(1 - p, generator).div_(1 - p);
}

void check_keep(const Call& call, c10::SymIntArrayRef shape) {
  const Tensor* keep = call.tensor(call.op.position_of("keep"));
  if (!keep) return;
  if (!keep->is_cuda() && is_float(keep->scalar_type()))
    return check_shape(call, "keep", *keep, shape);
  check_shape(call, "keep", *keep, {c10::SymInt(kDrawWords)});
  if (keep->is_cpu() || !holds_draw(*keep) || !keep->is_contiguous()) {
    fail(call, "keep is ", keep->toString(), ", but must come from _draw_dropout");
  }
  if (shape.empty() || shape.back() % cuda::kShare != 0 ||
      c10::multiply_integers(shape) > kMostDrawnElements) {
    fail(call, "x has shape ", shape, ", but must have a multiple of ", cuda::kShare,
         " columns, and at most ", kMostDrawnElements, " elements");
  }
}

Tensor kept_of(const Tensor& x, const Tensor& keep) {
  static const Op& dropout = registered_op("_dropout");
  return dropout.dispatch({x, c10::IValue(), keep, c10::IValue(), 1.0, c10::IValue()})[0];
}

Tensor keep_factors(const Tensor& keep, c10::SymIntArrayRef shape, ScalarType dtype) {
  if (!holds_draw(keep)) return keep.to(dtype);
  return kept_of(keep.new_ones({}, dtype).expand_symint(shape), keep);
}

}  // namespace fusewise::ops
