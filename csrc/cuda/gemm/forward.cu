#include "cuda/gemm/gate_gemm.cuh"

namespace fusewise::cuda {
template void launch_gate_gemm<Direction::Forward>(const GateGemm&, DType, Stream);
}
