// A block for each row, whose results wait in shared memory for their scale.
#include "cuda/fp8/e4m3.cuh"

#include "cuda/common/launch.h"
#include "cuda/common/packed_gate.cuh"
#include "cuda/common/pdl.cuh"
#include "cuda/fp8/fp8.h"

namespace fusewise::cuda {
namespace {

constexpr int kGatePack = 8;

FUSEWISE_INLINE char* pack_in_row(const Matrix& matrix, int pack, int element_bytes) {
  return matrix.data + blockIdx.x * matrix.row_bytes + pack * kGatePack * element_bytes;
}

template <DType kType, Direction kDirection>
__global__ void __launch_bounds__(tuning::kMostFp8GateThreads)
    fp8_gate_kernel(const __grid_constant__ Fp8Gate call) {
  using Gate = PackedGate<kType, kDirection, kGatePack>;
  using Words = typename Gate::Words;
  constexpr bool kBackward = kDirection == Direction::Backward;
  constexpr int kInputs = kBackward ? 3 : 2;
  constexpr int kResults = kBackward ? 2 : 1;
  extern __shared__ uint4 waiting[];
  const GateOperands& gate = call.gate;
  const Matrix inputs[] = {gate.gate, gate.up, call.grad};
  const Matrix results[] = {kBackward ? gate.grad_gate : gate.product, gate.grad_up};
  const int packs = gate.columns / kGatePack;

  Words next[kInputs] = {};
  const auto load = [&](int pack) {
    FUSEWISE_UNROLL(n, kInputs) {
      if (pack < packs) load_words<16>(pack_in_row(inputs[n], pack, 2), next[n]);
    }
  };
  wait_for_inputs(/*launch_dependents=*/false);
  load(threadIdx.x);
  const bool repeats_product = kBackward && gate.product.data != nullptr;
  const float product_inverse = repeats_product ? 1 / call.product_scales[blockIdx.x] : 0;

  RowMaximum<kType> maximum;
#pragma unroll 1
  for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) {
    Words in[kInputs], product, grads[2];
    memcpy(in, next, sizeof(in));
    load(pack + blockDim.x);
    Gate(gate).evaluate(in, product, grads);
    if (repeats_product) {
      store_e4m3<kType, kGatePack>(pack_in_row(gate.product, pack, 1), product, product_inverse);
    }
    FUSEWISE_UNROLL(m, kResults) {
      if (results[m].data == nullptr) continue;
      const uint32_t* const words = kBackward ? grads[m] : product;
      maximum.template add<kGatePack>(words);
      waiting[m * packs + pack] = {words[0], words[1], words[2], words[3]};
    }
  }

  const auto found = maximum.scale();
  if (threadIdx.x == 0)
    (kBackward ? call.grad_scales : call.product_scales)[blockIdx.x] = found.scale;
  for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) {
    FUSEWISE_UNROLL(m, kResults) {
      if (results[m].data == nullptr) continue;
      Words words;
      load_words<16>(reinterpret_cast<const char*>(waiting + m * packs + pack), words);
      store_e4m3<kType, kGatePack>(pack_in_row(results[m], pack, 1), words, found.inverse);
    }
  }
}

}  // namespace

bool fits_fp8_gate(int64_t result_columns) {
  return size_t(2 * result_columns) <= most_shared_bytes();
}

template <Direction kDirection>
void launch_fp8_gate(const Fp8Gate& call, DType dtype, Stream stream) {
  const GateOperands& gate = call.gate;
  const size_t shared_bytes = size_t{2} * gate.columns * (gate.grad_up.data ? 2 : 1);
  const int64_t packs = gate.columns / kGatePack;
  const int64_t turns = ceil_div(packs, tuning::fp8_gate_threads(shared_bytes));
  const int threads = int(ceil_div(packs, turns * kWarp) * kWarp);
  const auto kernel = dtype == DType::BFloat16 ? fp8_gate_kernel<DType::BFloat16, kDirection>
                                               : fp8_gate_kernel<DType::Float16, kDirection>;
  launch(reinterpret_cast<const void*>(kernel), {gate.rows, 1, threads, shared_bytes}, &call,
         stream);
}

template void launch_fp8_gate<Direction::Forward>(const Fp8Gate&, DType, Stream);
template void launch_fp8_gate<Direction::Backward>(const Fp8Gate&, DType, Stream);

}  // namespace fusewise::cuda
