#include "cuda/gemm/gate_gemm.cuh"

namespace fusewise::cuda {
template void launch_gate_gemm<Direction::Backward>(const GateGemm&, DType, Stream);
}
