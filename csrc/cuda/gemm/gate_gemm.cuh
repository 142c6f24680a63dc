// CUTLASS's ping-pong GEMM with our epilogue: one warpgroup multiplies while the other one gates.
#pragma once

#include "cuda/gemm/gate_epilogue.cuh"

#include <cutlass/epilogue/collective/detail.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cuda/common/launch.h"
#include "cuda/common/pdl.cuh"
#include "cuda/tuning.h"

namespace fusewise::cuda {

template <DType kType, Direction kDirection>
struct GateKernel {
  using Element =
      std::conditional_t<kType == DType::BFloat16, cutlass::bfloat16_t, cutlass::half_t>;
  using WeightLayout = std::conditional_t<kDirection == Direction::Forward,
                                          cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;
  static constexpr int kAlignment = kGemmAlignment / sizeof(Element);

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor,
      kAlignment, Element, WeightLayout, kAlignment, float,
      cute::Shape<cute::Int<tuning::kGemmRows>, cute::Int<tuning::kGemmColumns>,
                  cute::Int<tuning::kGemmDepth>>,
      cute::Shape<cute::Int<tuning::kGemmCluster>, cute::_1, cute::_1>,
      cutlass::gemm::collective::StageCount<tuning::kGemmStages>,
      cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
  using Epilogue = cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<
      GateEpilogue<kType, kDirection, tuning::kGemmRows, tuning::kGemmColumns>>;
  using Gemm =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::Gemm::MaxThreadsPerBlock, 1)
    __cluster_dims__(tuning::kGemmCluster, 1, 1)
        gate_gemm_kernel(const __grid_constant__ typename Kernel::Gemm::Params params) {
  extern __shared__ __align__(1024) char shared[];
  wait_for_inputs(/*launch_dependents=*/false);
  typename Kernel::Gemm{}(params, shared);
}

template <DType kType, Direction kDirection>
void launch_typed(const GateGemm& gemm, Stream stream) {
  using Kernel = GateKernel<kType, kDirection>;
  using Gemm = typename Kernel::Gemm;
  using Element = typename Kernel::Element;
  const auto stride = [](const Matrix& matrix) { return matrix.row_bytes / int(sizeof(Element)); };

  typename Gemm::Arguments args{};
  args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  args.problem_shape = {gemm.epilogue.rows, gemm.epilogue.columns, gemm.depth, 1};
  args.mainloop.ptr_A = reinterpret_cast<const Element*>(gemm.x.data);
  args.mainloop.ptr_B = reinterpret_cast<const Element*>(gemm.weight.data);
  cute::get<0>(args.mainloop.dA) = stride(gemm.x);
  cute::get<kDirection == Direction::Forward ? 0 : 1>(args.mainloop.dB) = stride(gemm.weight);
  args.epilogue = gemm.epilogue;
  args.hw_info.sm_count = multiprocessors();
  args.scheduler.raster_order = decltype(args.scheduler.raster_order)::AlongN;
  args.scheduler.max_swizzle_size = tuning::kGemmSwizzle;

  bind_context();  // The driver describes the operands to the TMA.
  const typename Gemm::Params params = Gemm::to_underlying_arguments(args, nullptr);
  const dim3 blocks = Gemm::get_grid_shape(params);
  const Grid grid{blocks.x, blocks.y, Gemm::MaxThreadsPerBlock, Gemm::SharedStorageSize, blocks.z};
  launch(reinterpret_cast<const void*>(&gate_gemm_kernel<Kernel>), grid, &params, stream);
}

template <Direction kDirection>
void launch_gate_gemm(const GateGemm& gemm, DType dtype, Stream stream) {
  dtype == DType::BFloat16 ? launch_typed<DType::BFloat16, kDirection>(gemm, stream)
                           : launch_typed<DType::Float16, kDirection>(gemm, stream);
}

}  // namespace fusewise::cuda
