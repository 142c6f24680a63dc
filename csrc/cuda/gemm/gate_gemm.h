// A matrix product with a gated unit in its epilogue, for sm_90.
//
//   Forward:   up = x weightᵀ, and from it and `gate` the product.
//   Backward:  the product's gradient = x weight, and from it, `gate` and `up` their gradients and
//              the product once more.
//
// For an activation with a bias, the bias is `gate` in forward and `up` in backward.
#pragma once

#include <cstdint>

#include "engine/engine.h"
#include "math/common/options.h"

namespace fusewise::cuda {

// Every row starts at a multiple of this, and is a multiple of it long.
constexpr int kGemmAlignment = 16;

enum class GateForm : uint8_t {
  Plain,    // act(gate) (up + offset)
  Biased,   // act(gate + up)
  Clamped,  // Plain, with a limit.
  Rounded,  // Plain or Clamped, with `rounds_steps`.
};

struct Matrix {
  char* data = nullptr;  // Null for a result that is not wanted.
  int64_t row_bytes = 0;
};

// Each matrix is rows × columns. The product may be written over `gate`.
struct GateOperands {
  int rows;
  int columns;
  Matrix gate, up, product, grad_gate, grad_up;
  GateForm form;
  int activation;  // As in kFirstActLike.
  Options<float> options;
};

struct GateGemm {
  int depth;
  Matrix x, weight;
  GateOperands epilogue;
};

// `dtype` is one of the two 16-bit ones, and no size is 0.
template <Direction kDirection>
void launch_gate_gemm(const GateGemm& gemm, DType dtype, Stream stream);

}  // namespace fusewise::cuda
