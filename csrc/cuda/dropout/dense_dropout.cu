// The usual dropout: of dense 16-bit tensors, with no activation. Making the mask sets its time, so
// it cannot spare the instructions that the plane engine spends on layouts.
#include "cuda/common/precision.cuh"

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/dropout/keep.cuh"
#include "math/planes/plane_table.h"

namespace fusewise::cuda {
namespace {

constexpr int kDropoutInputs = math::Dropout::kInputs;
constexpr int kIdentity = int(ActivationRow::identity);

struct DropoutArguments {
  Operand input[kDropoutInputs];
  char* output;
  uint32_t packs;
  bool launch_dependents;
};

template <class F, DType kType>
__global__ void __launch_bounds__(tuning::kMapThreads)
    dense_dropout_kernel(const __grid_constant__ DropoutArguments args) {
  const uint32_t pack = blockIdx.x * tuning::kMapThreads + threadIdx.x;
  wait_for_inputs(args.launch_dependents);
  if (pack >= args.packs) return;
  uint32_t words[kDropoutInputs][4] = {};
  FUSEWISE_UNROLL(n, kDropoutInputs) {
    const char* const data = args.input[n].data;
    if (n != F::kDrawn && data) load_words<16>(data + size_t{16} * pack, words[n]);
  }
  float keeps[kShare], out[kShare];
  draw_keeps<kShare>(*reinterpret_cast<const Draw*>(args.input[F::kDrawn].data), pack * kShare,
                     keeps);
  FUSEWISE_UNROLL(i, kShare) {
    float x[kDropoutInputs];
    FUSEWISE_UNROLL(n, kDropoutInputs) {
      x[n] = args.input[n].data ? element<kType>(words[n], i) : -0.0F;
    }
    x[F::kDrawn] = keeps[i];
    F::apply(x, math::AnyAct<FullMath<Storage::Any32>, float>{kIdentity, 0}, PlaneOptions<float>{},
             out + i);
  }
  store_pack<kType, kShare>(args.output + size_t{16} * pack, out);
}

bool is_dense_operand(const PlanePlan& plan, int s, DType dtype) {
  int64_t stride = size_of(dtype);
  for (int d = 0; d < 3; stride *= plan.dim[d++].size) {
    if (plan.dim[d].size > 1 && plan.dim[d].stride[s] != stride) return false;
  }
  return plan.operand[s].dtype == dtype && uintptr_t(plan.operand[s].data) % 16 == 0;
}

template <class F>
bool launch_if_dense(PlanePlan plan, Stream stream) {
  plan = plan.led_by(plan.dense_dim(slot::kPlaneOutput));
  const Operand& output = plan.operand[slot::kPlaneOutput];
  if (size_of(output.dtype) != 2 || plan.plane_options.act != kIdentity) return false;
  DropoutArguments args{{}, output.data, uint32_t(plan.elements() / kShare), false};
  for (int n = 0; n < kDropoutInputs; ++n) {
    // Without an activation, backward has no use for x.
    if (std::is_same_v<F, math::DropoutBackward> && n == F::kX) continue;
    args.input[n] = plan.operand[n];
    if (n != F::kDrawn && plan.has(n) && !is_dense_operand(plan, n, output.dtype)) return false;
  }
  const Grid grid{ceil_div(args.packs, tuning::kMapThreads), 1, tuning::kMapThreads};
  args.launch_dependents = grid.launches_dependents();
  const auto kernel = output.dtype == DType::BFloat16 ? dense_dropout_kernel<F, DType::BFloat16>
                                                      : dense_dropout_kernel<F, DType::Float16>;
  launch(reinterpret_cast<const void*>(kernel), grid, &args, stream);
  return true;
}

}  // namespace

bool launch_dense_dropout(const PlanePlan& plan, Stream stream) {
  if (plan.plane_formula == PlaneFormula::Dropout)
    return launch_if_dense<math::Dropout>(plan, stream);
  return plan.plane_formula == PlaneFormula::DropoutBackward &&
         launch_if_dense<math::DropoutBackward>(plan, stream);
}

}  // namespace fusewise::cuda
